#include "data/corpus/streams/zstd.h"

#include <zstd_errors.h>

/* A lack of memory is not the file's fault, so it is never skipped. */
static Status refuse(size_t result) {
    switch (ZSTD_getErrorCode(result)) {
    case ZSTD_error_memory_allocation:
        return fail(ERROR_SYSTEM, "out of host memory for the zstd data's window of up to 2 GiB");
    case ZSTD_error_dictionary_wrong:
        return fail(ERROR_INPUT, "the zstd data needs a dictionary; unpack it with zstd -D first");
    default: return fail(ERROR_INPUT, "the zstd data is damaged (%s)", ZSTD_getErrorName(result));
    }
}

static Status decompress_some(Zstd *zstd, ZSTD_outBuffer *out) {
    Stream *packed = zstd->packed;
    bool has_input = stream_fill(packed, 1); /* without any, it may still hold output */
    ZSTD_inBuffer in = {packed->data, (size_t)packed->bytes, 0};
    size_t result = ZSTD_decompressStream(zstd->context, out, &in);
    stream_take(packed, (int64_t)in.pos);
    if (ZSTD_isError(result))
        return refuse(result);
    zstd->in_frame = result != 0;
    if (has_input || out->pos > 0 || !zstd->in_frame)
        return OK;
    TRY(stream_status(packed));
    return fail(ERROR_INPUT, "the zstd data is cut short");
}

Status zstd_pull(void *context, char *data, int64_t room, int64_t *got) {
    Zstd *zstd = context;
    if (!zstd->context) {
        if (!(zstd->context = ZSTD_createDCtx()))
            return fail(ERROR_SYSTEM, "cannot start libzstd");
        ZSTD_DCtx_setParameter(zstd->context, ZSTD_d_windowLogMax,
                               ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
    }
    ZSTD_outBuffer out = {data, (size_t)room, 0};
    Status status = OK;
    while (status == OK && out.pos == 0) {
        if (!zstd->in_frame && !stream_skip_padding(zstd->packed))
            return stream_status(zstd->packed);
        status = decompress_some(zstd, &out);
    }
    *got = (int64_t)out.pos;
    return status;
}

void zstd_close(Zstd *zstd) {
    ZSTD_freeDCtx(zstd->context);
}
