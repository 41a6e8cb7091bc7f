#include "shard/cluster/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "shard/cluster/net.h"

enum { READ_BYTES = 1 << 14 };

static char *make_room(Buffer *buffer, int64_t bytes) {
    if (buffer->used + bytes > buffer->capacity) {
        buffer->capacity = max64(2 * buffer->capacity, buffer->used + bytes);
        buffer->data = memory_resize(buffer->data, buffer->capacity, 1);
    }
    return buffer->data + buffer->used;
}

static void drop_front(Buffer *buffer, int64_t bytes) {
    buffer->used -= bytes;
    if (bytes > 0)
        memmove(buffer->data, buffer->data + bytes, (size_t)buffer->used);
}

void wire_send(Wire *wire, const Header *header, const void *body) {
    if (wire->broken)
        return;
    char *to = make_room(&wire->out, (int64_t)sizeof *header + header->bytes);
    memcpy(to, header, sizeof *header);
    if (header->bytes > 0)
        memcpy(to + sizeof *header, body, (size_t)header->bytes);
    wire->out.used += (int64_t)sizeof *header + header->bytes;
    wire_flush(wire);
}

/* A failure to send is left for the reading side to find, after the peer's last messages. */
void wire_flush(Wire *wire) {
    if (wire->out.used == 0)
        return;
    ssize_t sent = send(wire->socket, wire->out.data, (size_t)wire->out.used, MSG_NOSIGNAL);
    if (sent >= 0)
        drop_front(&wire->out, sent);
    else if (errno != EAGAIN && errno != EINTR)
        wire->out.used = 0;
}

void wire_fill(Wire *wire) {
    drop_front(&wire->in, wire->consumed);
    wire->consumed = 0;
    ssize_t got = recv(wire->socket, make_room(&wire->in, READ_BYTES), READ_BYTES, 0);
    if (got > 0)
        wire->in.used += got;
    else if (got == 0 || (errno != EAGAIN && errno != EINTR))
        wire->broken = true;
}

bool wire_next(Wire *wire, Header *header, const char **body) {
    int64_t left = wire->in.used - wire->consumed - (int64_t)sizeof *header;
    if (left < 0)
        return false;
    memcpy(header, wire->in.data + wire->consumed, sizeof *header);
    if (header->bytes < 0 || header->bytes > MAX_MESSAGE_BYTES) {
        wire->broken = true;
        return false;
    }
    if (left < header->bytes)
        return false;
    header->tag[TAG_BYTES - 1] = header->activity.operation[OPERATION_BYTES - 1] = '\0';
    *body = wire->in.data + wire->consumed + sizeof *header;
    wire->consumed += (int64_t)sizeof *header + header->bytes;
    return true;
}

void wire_close(Wire *wire, double deadline) {
    char ignored[256];
    if (wire->socket >= 0 &&
        net_send(wire->socket, wire->out.data, wire->out.used, deadline) == OK &&
        shutdown(wire->socket, SHUT_WR) == 0)
        while (net_receive(wire->socket, ignored, sizeof ignored, deadline) == OK)
            continue;
    net_close(&wire->socket);
    free(wire->in.data);
    free(wire->out.data);
}
