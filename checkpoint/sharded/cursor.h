/* One thread's state while it reads frames. */
#pragma once

#include "base/file.h"
#include "checkpoint/sharded/codec.h"

typedef struct {
    FrameRecord record; /* with `tensor` as the table's index */
    int shard;
} Frame;

/* Whole rows of a tensor that was saved split by columns draw on one frame of each tensor rank in
 * turn, so that many are kept decoded. */
enum { CACHED_FRAMES = 8 };

typedef struct {
    const Frame *frame;
    float *values;
    int64_t last_read;
} Decoded;

typedef struct {
    const char *folder; /* the checkpoint's */
    Codec codec;
    File file;
    int shard;
    int64_t reads;
    Decoded cache[CACHED_FRAMES];
} Cursor;

/* The most that one allocates. */
int64_t cursor_bytes(void);
void cursor_free(Cursor *cursor);

/* Reads and checks a whole frame. */
Status cursor_decode(Cursor *cursor, const Frame *frame, float *values);
/* Copies what the frames have of a region into its `values`, and counts the elements. */
Status cursor_copy(Cursor *cursor, const Frame *frames, int64_t count, const Region *region,
                   float *values, int64_t *copied);
