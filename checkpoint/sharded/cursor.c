#include "checkpoint/sharded/cursor.h"

#include <stdlib.h>

#include "base/memory.h"

int64_t cursor_bytes(void) {
    return CODEC_BYTES + CACHED_FRAMES * (int64_t)FRAME_ELEMENTS * 4;
}

void cursor_free(Cursor *cursor) {
    codec_free(&cursor->codec);
    file_close(&cursor->file);
    for (int i = 0; i < CACHED_FRAMES; i++)
        free(cursor->cache[i].values);
}

Status cursor_decode(Cursor *cursor, const Frame *frame, float *values) {
    if (!cursor->codec.packed)
        codec_init(&cursor->codec);
    if (!cursor->file.path || cursor->shard != frame->shard) {
        file_close(&cursor->file);
        cursor->shard = frame->shard;
        TRY(file_open(path_format("%s/" SHARD_NAME, cursor->folder, frame->shard).text,
                      &cursor->file));
    }
    Status status;
    int tries = 0;
    do {
        const void *packed;
        TRY(file_read_direct(&cursor->file, frame->record.offset, frame->record.bytes,
                             cursor->codec.packed, &packed));
        status = codec_decode(&cursor->codec, packed, &frame->record, values);
    } while (remote_read_again(cursor->folder, status, &tries));
    return error_context(status, "%s is damaged", cursor->file.path);
}

/* Takes over an entry that the last read did not use before it takes more memory. */
static Status decode_cached(Cursor *cursor, const Frame *frame, const float **values) {
    Decoded *entry = NULL;
    for (int i = 0; i < CACHED_FRAMES && !entry; i++)
        if (cursor->cache[i].frame == frame)
            entry = &cursor->cache[i];
    for (int i = 0; i < CACHED_FRAMES && !entry; i++)
        if (!cursor->cache[i].frame || cursor->cache[i].last_read < cursor->reads - 1 ||
            i == CACHED_FRAMES - 1)
            entry = &cursor->cache[i];
    if (entry->frame != frame) {
        if (!entry->values)
            entry->values = NEW(float, FRAME_ELEMENTS);
        entry->frame = NULL;
        TRY(cursor_decode(cursor, frame, entry->values));
        entry->frame = frame;
    }
    entry->last_read = cursor->reads;
    *values = entry->values;
    return OK;
}

/* The columns that a region has in one of the tensor's rows, and where the first is in the region.
 */
typedef struct {
    int64_t first, end, offset;
} RowPart;

static RowPart part_in_row(const Region *region, int64_t row) {
    int64_t start = (row - region->box.row) * region->box.columns;
    int64_t first = max64(start, region->first),
            end = min64(start + region->box.columns, region->first + region->count);
    return (RowPart){region->box.column + first - start, region->box.column + end - start,
                     first - region->first};
}

static int64_t row_of(const Region *region, int64_t offset) {
    return region->box.row + (region->first + offset) / region->box.columns;
}

/* Copies what the frame has of the region, and counts it. */
static Status copy_overlap(Cursor *cursor, const Frame *frame, const Region *region, float *values,
                           int64_t *copied) {
    const Region *held = &frame->record.region;
    if (memcmp(held, region, sizeof *region) == 0) {
        *copied += region->count;
        return cursor_decode(cursor, frame, values);
    }
    const float *decoded = NULL;
    int64_t last = min64(row_of(held, held->count - 1), row_of(region, region->count - 1));
    for (int64_t row = max64(row_of(held, 0), row_of(region, 0)); row <= last; row++) {
        RowPart from = part_in_row(held, row), to = part_in_row(region, row);
        int64_t first = max64(from.first, to.first), count = min64(from.end, to.end) - first;
        if (count <= 0)
            continue;
        if (!decoded)
            TRY(decode_cached(cursor, frame, &decoded));
        memcpy(values + to.offset + first - to.first, decoded + from.offset + first - from.first,
               (size_t)count * sizeof *values);
        *copied += count;
    }
    return OK;
}

Status cursor_copy(Cursor *cursor, const Frame *frames, int64_t count, const Region *region,
                   float *values, int64_t *copied) {
    cursor->reads++;
    *copied = 0;
    for (int64_t i = 0; i < count; i++)
        TRY(copy_overlap(cursor, &frames[i], region, values, copied));
    return OK;
}
