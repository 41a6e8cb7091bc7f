#include "data/corpus/streams/gzip.h"

enum { GZIP_WRAPPER = 16 };

static Status inflate_some(Gzip *gzip) {
    Stream *packed = gzip->packed;
    if (!stream_fill(packed, 1)) {
        TRY(stream_status(packed));
        return fail(ERROR_INPUT, "the gzip data is cut short");
    }
    gzip->zlib.next_in = (Bytef *)packed->data;
    gzip->zlib.avail_in = (uInt)packed->bytes;
    int result = inflate(&gzip->zlib, Z_NO_FLUSH);
    stream_take(packed, packed->bytes - gzip->zlib.avail_in);
    gzip->in_member = result != Z_STREAM_END;
    if (result != Z_OK && result != Z_STREAM_END)
        return fail(ERROR_INPUT, "the gzip data is damaged (%s)",
                    gzip->zlib.msg ? gzip->zlib.msg : zError(result));
    return OK;
}

Status gzip_pull(void *context, char *data, int64_t room, int64_t *got) {
    Gzip *gzip = context;
    if (!gzip->begun && inflateInit2(&gzip->zlib, GZIP_WRAPPER + MAX_WBITS) != Z_OK)
        return fail(ERROR_SYSTEM, "cannot start zlib");
    gzip->begun = true;
    gzip->zlib.next_out = (Bytef *)data;
    gzip->zlib.avail_out = (uInt)room;
    Status status = OK;
    while (status == OK && *got == 0) {
        if (!gzip->in_member) {
            if (!stream_skip_padding(gzip->packed))
                return stream_status(gzip->packed);
            inflateReset(&gzip->zlib);
        }
        status = inflate_some(gzip);
        *got = room - gzip->zlib.avail_out;
    }
    return status;
}

void gzip_close(Gzip *gzip) {
    if (gzip->begun)
        inflateEnd(&gzip->zlib);
}
