/* This rank's shard file: which frames go in it, and their way from the state to the disk.
 *
 * Frames pass through a pinned buffer. If the buffer holds them all it is a snapshot, and training
 * can go on while it is written; a smaller one is filled and written in turns. Ranks that hold the
 * same piece each save an equal part of it.
 */
#pragma once

#include "base/file.h"
#include "checkpoint/sharded/codec.h"
#include "shard/parallel/param_group.h"

typedef struct {
    const ParamGroup *groups;
    Device *device;
    int threads;
    bool is_snapshot;
    FrameRecord *records;
    int64_t *state_offsets, *buffer_offsets; /* by record */
    int64_t count;
    char *buffer;
    int64_t capacity;
    int64_t max_bytes;         /* of the file; the same on every rank */
    int64_t buffered, written; /* records */
    Codec *codecs;             /* by thread */
} ShardOutput;

void shard_output_lay_out(ShardOutput *output, const ParamGroup *groups, int group_count,
                          bool snapshot, Arena *arena);
void shard_output_free(ShardOutput *output);

/* Starts a save: copies as many frames as fit into the buffer. On the device's driving thread. */
Status shard_output_begin(ShardOutput *output);
/* Writes and syncs the file. With a snapshot it does not touch the device, and may run on any
 * thread. */
Status shard_output_write(ShardOutput *output, const char *path, ShardSummary *summary);
