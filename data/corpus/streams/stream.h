/* Bytes pulled from a file or from another stream, in a buffer that can be looked into.
 *
 * A failure ends the stream, and what came before it can still be read. Whoever reaches the end
 * asks stream_status() whether it was the true one. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Gives 0 bytes at the end. Bytes that come with a failure count. */
typedef Status (*StreamPull)(void *context, char *data, int64_t room, int64_t *got);

/* Set `pull` and `context`, and zero the rest. */
typedef struct {
    StreamPull pull;
    void *context;
    char *data; /* [bytes], not yet taken; stream_fill() may move them */
    int64_t bytes;
    bool ended;
    char *buffer;
    int64_t capacity;
    Failure failure;
} Stream;

/* Whether there are now `wanted` bytes or more. */
bool stream_fill(Stream *stream, int64_t wanted);
void stream_free(Stream *stream);

static inline void stream_take(Stream *stream, int64_t bytes) {
    stream->data += bytes;
    stream->bytes -= bytes;
}

static inline Status stream_status(const Stream *stream) {
    return failure_raise(&stream->failure);
}

/* Whether the next bytes, `offset` ahead, are these. */
bool stream_has(Stream *stream, int64_t offset, const char *bytes, int64_t count);
#define STREAM_STARTS(stream, literal) stream_has((stream), 0, (literal), sizeof(literal) - 1)

/* Takes the NULs that tar pads with when it writes to a pipe; false if nothing follows them. */
bool stream_skip_padding(Stream *stream);

/* Its context points to the descriptor. */
Status stream_pull_descriptor(void *context, char *data, int64_t room, int64_t *got);
