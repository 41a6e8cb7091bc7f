#include "checkpoint/sharded/codec.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/memory.h"

void codec_init(Codec *codec) {
    *codec = (Codec){.planes = NEW(unsigned char, FRAME_MAX_BYTES),
                     .packed = NEW(unsigned char, FRAME_MAX_BYTES + DIRECT_SLACK)};
}

void codec_free(Codec *codec) {
    ZSTD_freeCCtx(codec->compressor);
    ZSTD_freeDCtx(codec->decompressor);
    free(codec->planes);
    free(codec->packed);
    *codec = (Codec){0};
}

static void split_planes(const void *values, int64_t count, DType dtype, unsigned char *planes) {
    const uint32_t *words = values;
    const uint16_t *halves = values;
    if (dtype_is_16_bit(dtype)) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            planes[i] = (unsigned char)halves[i];
            planes[count + i] = (unsigned char)(halves[i] >> 8);
        }
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        planes[i] = (unsigned char)words[i];
        planes[count + i] = (unsigned char)(words[i] >> 8);
        planes[2 * count + i] = (unsigned char)(words[i] >> 16);
        planes[3 * count + i] = (unsigned char)(words[i] >> 24);
    }
}

/* bf16 is the upper two planes of fp32. */
static void join_planes(const unsigned char *planes, int64_t count, DType dtype, float *values) {
    if (dtype == DTYPE_F16) {
        for (int64_t i = 0; i < count; i++)
            values[i] = f16_to_float((uint16_t)(planes[i] | planes[count + i] << 8));
        return;
    }
    const unsigned char *upper = dtype == DTYPE_BF16 ? planes : planes + 2 * count;
    uint32_t kept = dtype == DTYPE_BF16 ? 0xFFFF0000u : 0xFFFFFFFFu;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = (planes[i] | (uint32_t)planes[count + i] << 8 | (uint32_t)upper[i] << 16 |
                         (uint32_t)upper[count + i] << 24) &
                        kept;
        memcpy(&values[i], &bits, sizeof bits);
    }
}

/* Repeats among weights are chance, and cost more than they save, so the match finder is kept as
 * weak as zstd allows and the entropy coder does the work. */
static ZSTD_CCtx *create_compressor(void) {
    ZSTD_CCtx *compressor = ZSTD_createCCtx();
    if (compressor) {
        ZSTD_CCtx_setParameter(compressor, ZSTD_c_compressionLevel, 1);
        ZSTD_CCtx_setParameter(compressor, ZSTD_c_hashLog, 6);
        ZSTD_CCtx_setParameter(compressor, ZSTD_c_minMatch, 7);
    }
    return compressor;
}

/* Each plane ends a zstd block, so that it gets a code table of its own. */
Status codec_encode(Codec *codec, const void *values, FrameRecord *record) {
    if (!codec->compressor && !(codec->compressor = create_compressor()))
        return fail(ERROR_SYSTEM, "no memory for zstd");
    int64_t count = record->region.count, planes = dtype_size((DType)record->dtype);
    split_planes(values, count, (DType)record->dtype, codec->planes);
    ZSTD_CCtx_reset(codec->compressor, ZSTD_reset_session_only);
    ZSTD_CCtx_setPledgedSrcSize(codec->compressor, (uint64_t)count * (uint64_t)planes);
    ZSTD_outBuffer out = {codec->packed, (size_t)FRAME_MAX_BYTES, 0};
    for (int64_t plane = 0; plane < planes; plane++) {
        ZSTD_inBuffer in = {codec->planes + plane * count, (size_t)count, 0};
        size_t left = ZSTD_compressStream2(codec->compressor, &out, &in,
                                           plane == planes - 1 ? ZSTD_e_end : ZSTD_e_flush);
        if (left != 0)
            return fail(ERROR_SYSTEM, "zstd: %s",
                        ZSTD_isError(left) ? ZSTD_getErrorName(left) : "a frame is too large");
    }
    record->bytes = (int64_t)out.pos;
    record->checksum = XXH3_64bits(codec->packed, out.pos);
    return OK;
}

Status codec_decode(Codec *codec, const void *packed, const FrameRecord *record, float *values) {
    if (!codec->decompressor && !(codec->decompressor = ZSTD_createDCtx()))
        return fail(ERROR_SYSTEM, "no memory for zstd");
    if (XXH3_64bits(packed, (size_t)record->bytes) != record->checksum)
        return fail(ERROR_INPUT, "the frame at byte %lld fails its checksum",
                    (long long)record->offset);
    size_t wanted = (size_t)(record->region.count * dtype_size((DType)record->dtype));
    size_t bytes = ZSTD_decompressDCtx(codec->decompressor, codec->planes, wanted, packed,
                                       (size_t)record->bytes);
    if (bytes != wanted)
        return fail(ERROR_INPUT, "the frame at byte %lld does not hold its %zu bytes",
                    (long long)record->offset, wanted);
    join_planes(codec->planes, record->region.count, (DType)record->dtype, values);
    return OK;
}
