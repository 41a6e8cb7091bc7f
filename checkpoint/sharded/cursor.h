/* One thread's state while it reads frames. */
#pragma once

#include "checkpoint/sharded/reader.h"

/* Whole rows of a tensor that was saved split by columns draw on one frame of each tensor rank in
 * turn, so that many are kept decoded. */
enum { CACHED_FRAMES = 8 };

typedef struct {
    const Frame *frame;
    float *values;
    int64_t last_read;
} Decoded;

typedef struct Cursor {
    Codec codec;
    File file;
    int shard;
    int64_t reads;
    Decoded cache[CACHED_FRAMES];
} Cursor;

void cursor_free(Cursor *cursor);
