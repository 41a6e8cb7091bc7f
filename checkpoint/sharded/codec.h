/* One frame's values to and from zstd.
 *
 * The values are split into byte planes first: all their lowest bytes, then all the next, and so
 * on. That puts the exponents, which are all that compresses, together. A Codec serves one thread.
 */
#pragma once

#include <zstd.h>

#include "checkpoint/sharded/format.h"

/* The most that a frame takes in a file, and that a Codec allocates. */
#define FRAME_MAX_BYTES ((int64_t)ZSTD_COMPRESSBOUND(4 * (size_t)FRAME_ELEMENTS))
#define CODEC_BYTES (2 * FRAME_MAX_BYTES + MIB)

typedef struct {
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *decompressor;
    unsigned char *planes;
    unsigned char *packed; /* the frame as it is in the file */
} Codec;

void codec_init(Codec *codec);
void codec_free(Codec *codec);

/* Leaves the frame in `packed`, and sets the record's size and checksum. */
Status codec_encode(Codec *codec, const void *values, FrameRecord *record);
/* Checks a frame against its record, and gives its values. */
Status codec_decode(Codec *codec, const void *packed, const FrameRecord *record, float *values);
