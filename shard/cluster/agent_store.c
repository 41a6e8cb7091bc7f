/* A request is an operation byte and its fields; a string is a 64-bit length and its bytes, all in
 * the host's byte order. The first request must carry the magic number. */
#include "shard/cluster/agent_store.h"

#include <string.h>

#include "shard/cluster/net.h"

enum { REQUEST_VALIDATE = 0, REQUEST_SET = 1, REQUEST_GET = 3, REQUEST_CHECK = 5 };
enum { CHECK_PRESENT = 0 };
static const uint32_t MAGIC = 0x3C85F7CE;

typedef struct {
    unsigned char data[3 * STORE_VALUE_BYTES];
    int64_t bytes;
} Request;

static void add(Request *request, const void *data, size_t bytes) {
    memcpy(request->data + request->bytes, data, bytes);
    request->bytes += (int64_t)bytes;
}

static void add_string(Request *request, const char *text) {
    uint64_t length = strnlen(text, STORE_VALUE_BYTES - 1);
    add(request, &length, sizeof length);
    add(request, text, length);
}

static Status exchange(const AgentStore *store, const Request *request, void *reply,
                       int64_t bytes) {
    Status status = net_send(store->socket, request->data, request->bytes, store->deadline);
    if (status == OK)
        status = net_receive(store->socket, reply, bytes, store->deadline);
    return error_context(status, "torchrun's store");
}

static Status check(const AgentStore *store, const char *key, bool *present) {
    Request request = {{REQUEST_CHECK}, 1};
    add(&request, &(uint64_t){1}, sizeof(uint64_t));
    add_string(&request, key);
    unsigned char reply = !CHECK_PRESENT;
    TRY(exchange(store, &request, &reply, 1));
    *present = reply == CHECK_PRESENT;
    return OK;
}

Status agent_store_open(const char *host, int port, double deadline, AgentStore *store) {
    *store = (AgentStore){.socket = -1, .deadline = deadline};
    TRY(error_context(net_connect(host, port, deadline, &store->socket), "torchrun's store"));
    Request request = {{REQUEST_VALIDATE}, 1};
    add(&request, &MAGIC, sizeof MAGIC);
    return exchange(store, &request, NULL, 0);
}

void agent_store_close(AgentStore *store) {
    net_close(&store->socket);
}

Status agent_store_set(const AgentStore *store, const char *key, const char *value) {
    Request request = {{REQUEST_SET}, 1};
    add_string(&request, key);
    add_string(&request, value);
    TRY(exchange(store, &request, NULL, 0));
    /* A set has no reply, so only a later one shows that it arrived. */
    return check(store, key, &(bool){false});
}

Status agent_store_get(const AgentStore *store, const char *key, char value[STORE_VALUE_BYTES]) {
    bool present = false;
    value[0] = '\0';
    TRY(check(store, key, &present)); /* older servers drop a client that gets a missing key */
    if (!present)
        return OK;
    Request request = {{REQUEST_GET}, 1};
    add_string(&request, key);
    uint64_t length = 0;
    TRY(exchange(store, &request, &length, sizeof length));
    if (length >= STORE_VALUE_BYTES)
        return fail(ERROR_PEER, "torchrun's store gave %llu bytes for %s",
                    (unsigned long long)length, key);
    value[length] = '\0';
    return exchange(store, &(Request){0}, value, (int64_t)length);
}
