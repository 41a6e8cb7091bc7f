#include "data/corpus/streams/stream.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

enum { PULL_BYTES = 1 << 16 };

static void make_room(Stream *stream, int64_t wanted) {
    if (stream->buffer && stream->data - stream->buffer + wanted + PULL_BYTES <= stream->capacity)
        return;
    if (stream->buffer && stream->data != stream->buffer)
        memmove(stream->buffer, stream->data, (size_t)stream->bytes);
    if (wanted + PULL_BYTES > stream->capacity) {
        stream->capacity = 2 * wanted + PULL_BYTES;
        stream->buffer = memory_resize(stream->buffer, stream->capacity, 1);
    }
    stream->data = stream->buffer;
}

bool stream_fill(Stream *stream, int64_t wanted) {
    while (stream->bytes < wanted && !stream->ended) {
        int64_t got = 0;
        make_room(stream, wanted);
        Status status =
            stream->pull(stream->context, stream->data + stream->bytes, PULL_BYTES, &got);
        failure_keep(&stream->failure, status);
        stream->bytes += got;
        stream->ended = got == 0 || status != OK;
    }
    return stream->bytes >= wanted;
}

void stream_free(Stream *stream) {
    free(stream->buffer);
    stream->buffer = NULL;
}

bool stream_has(Stream *stream, int64_t offset, const char *bytes, int64_t count) {
    return stream_fill(stream, offset + count) &&
           memcmp(stream->data + offset, bytes, (size_t)count) == 0;
}

bool stream_skip_padding(Stream *stream) {
    while (STREAM_STARTS(stream, "\0"))
        stream_take(stream, 1);
    return stream->bytes > 0;
}

Status stream_pull_descriptor(void *context, char *data, int64_t room, int64_t *got) {
    ssize_t result;
    do
        result = read(*(int *)context, data, (size_t)room);
    while (result < 0 && errno == EINTR);
    if (result < 0)
        return fail_errno(errno == EIO ? ERROR_SYSTEM : ERROR_INPUT, "cannot read it");
    *got = result;
    return OK;
}
