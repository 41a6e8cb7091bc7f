#include "shard/cluster/rendezvous.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/memory.h"
#include "shard/cluster/agent_store.h"
#include "shard/cluster/rendezvous_host.h"

/* Replaces the store's address in `launch` with rank 0's. */
static Status ask_store(Launch *launch, double deadline) {
    char nonce[32], key[64], reply[STORE_VALUE_BYTES] = "";
    snprintf(nonce, sizeof nonce, "%016" PRIx64, launch_random_token());
    snprintf(key, sizeof key, HELLO_KEY, launch->rank);
    Status status;
    AgentStore store;
    TRY_OR_DONE(agent_store_open(launch->host, launch->port, deadline + 1, &store));
    TRY_OR_DONE(agent_store_set(&store, key, nonce));
    snprintf(key, sizeof key, REPLY_KEY, nonce);
    for (int attempt = 1; !reply[0]; attempt++) {
        if (clock_now() > deadline)
            TRY_OR_DONE(fail(ERROR_TIMEOUT, "it did not come within --timeout"));
        clock_sleep(attempt < 50 ? 0.002 * attempt : 0.1);
        TRY_OR_DONE(agent_store_get(&store, key, reply));
    }
    char *end;
    launch->token = strtoull(reply, &end, 16);
    launch->port = (int)strtol(end, &end, 10);
    /* If rank 0 reached the store over loopback, it is wherever the store is. */
    if (launch->local_size == launch->size)
        snprintf(launch->host, sizeof launch->host, "127.0.0.1");
    else if (*end == ' ' && !net_is_loopback(end + 1))
        snprintf(launch->host, sizeof launch->host, "%s", end + 1);
done:
    agent_store_close(&store);
    return status;
}

static Status join(Launch launch, double timeout, Contact *contact, Welcome *welcome) {
    if (launch.agent_store)
        TRY(ask_store(&launch, clock_now() + timeout));
    TRY(net_connect(launch.host, launch.port, clock_now() + timeout, &contact->socket));
    /* Rank 0 began its wait before now, so its list of missing ranks comes before this deadline. */
    double deadline = clock_now() + timeout + 2;
    Hello hello = {GREETING, launch.token, launch.rank, launch.size, host_name()};
    TRY(net_send(contact->socket, &hello, sizeof hello, deadline));
    TRY(net_receive(contact->socket, welcome, sizeof *welcome, deadline));
    if (strncmp(welcome->greeting, "tessera ", 8) != 0)
        return fail(ERROR_INPUT, "another program answers at %s port %d; set another MASTER_PORT",
                    launch.host, launch.port);
    welcome->problem[sizeof welcome->problem - 1] = '\0';
    welcome->address.text[sizeof welcome->address.text - 1] = '\0';
    contact->host = welcome->host;
    contact->host.text[sizeof contact->host.text - 1] = '\0';
    if (welcome->status != OK)
        return fail(welcome->status == ERROR_INPUT ? ERROR_INPUT : ERROR_TIMEOUT, "%s",
                    welcome->problem);
    return OK;
}

/* Rank 0 keeps a socket for every rank, and Gloo one for every peer of every group. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

Status rendezvous_meet(const Launch *launch, double timeout, Membership *membership,
                       Contact **contacts) {
    int count = launch->rank == 0 ? launch->size : 1;
    Contact *met = NEW(Contact, count);
    for (int i = 0; i < count; i++)
        met[i] = (Contact){-1, host_name()};
    Welcome welcome = {.local_size = 1, .one_host = true, .address = {"127.0.0.1"}};
    Status status = OK;
    raise_descriptor_limit();
    if (launch->rank > 0)
        status = error_context(join(*launch, timeout, met, &welcome),
                               "rank %d on %s, meeting rank 0", launch->rank, host_name().text);
    else if (launch->size > 1)
        status = rendezvous_host(launch, timeout, met, &welcome);
    if (status != OK) {
        for (int i = 0; i < count; i++)
            net_close(&met[i].socket);
        free(met);
        return status;
    }
    *membership = (Membership){
        .rank = launch->rank,
        .size = launch->size,
        .local_rank = launch->local_rank >= 0 ? launch->local_rank : welcome.local_rank,
        .local_size = launch->local_size >= 0 ? launch->local_size : welcome.local_size,
        .one_host = welcome.one_host,
        .address = welcome.address,
    };
    *contacts = met;
    return OK;
}
