/* Framed messages over one socket, buffered both ways so that no call blocks. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { TAG_BYTES = 48, OPERATION_BYTES = 32, MAX_MESSAGE_BYTES = 1 << 24 };
enum { MESSAGE_DATA, MESSAGE_HEARTBEAT, MESSAGE_REPORT, MESSAGE_VERDICT, MESSAGE_GOODBYE };

/* What a rank's main thread is doing. Every rank passes the same points, so the one with the lowest
 * count, and then the lowest place, is the one that the others wait for. */
typedef struct {
    int64_t count, place, step;
    char operation[OPERATION_BYTES];
} Activity;

typedef struct {
    int32_t kind, from, to, status;
    int64_t bytes; /* of the body that follows */
    char tag[TAG_BYTES];
    Activity activity;
} Header;

typedef struct {
    char *data;
    int64_t used, capacity;
} Buffer;

typedef struct {
    int socket;
    Buffer in, out;
    int64_t consumed; /* of `in` */
    bool broken;      /* closed by the peer, failed, or sent nonsense */
} Wire;

void wire_send(Wire *wire, const Header *header, const void *body);
/* Move what the socket takes or has. */
void wire_flush(Wire *wire);
void wire_fill(Wire *wire);
/* The next whole message, if there is one. `body` lasts until the next wire_fill(). */
bool wire_next(Wire *wire, Header *header, const char **body);
/* Waits, until `deadline` at most, for the peer to close as well. Closing over unread data would
 * reset the connection, and could lose this side's last messages. */
void wire_close(Wire *wire, double deadline);
