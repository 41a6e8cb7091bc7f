/* Reading a checkpoint by logical tensor, whatever layout wrote it. Only the frames that a region
 * touches are read, and each is verified as it is. Damage is ERROR_INPUT, with the file named. */
#pragma once

#include "base/file.h"
#include "checkpoint/sharded/codec.h"
#include "models/units/tensors.h"

typedef struct {
    FrameRecord record; /* with `tensor` as the table's index */
    int shard;
} Frame;

typedef struct {
    Path folder;
    File pin; /* a shared lock on the manifest, which keeps retention away */
    json_t *manifest;
    bool too_new; /* after a failed open: a later version wrote it */
    int64_t step;
    ModelConfig config;
    TensorTable table;

    /* After checkpoint_index(). */
    Frame *frames; /* by tensor, then kind */
    int64_t frame_count;
    int64_t *starts; /* [tensors · kinds + 1]: where each one's frames begin */
    struct Cursor *cursors;
    int cursor_count;
} Checkpoint;

/* Reads the manifest alone. Close the checkpoint even if this fails. */
Status checkpoint_open(const char *folder, Checkpoint *checkpoint);
/* Reads the shard files' footers, checks that they cover every tensor, and readies `threads` to
 * read. */
Status checkpoint_index(Checkpoint *checkpoint, int threads);
void checkpoint_close(Checkpoint *checkpoint);

/* A StateSource on a Checkpoint. */
Status checkpoint_read(void *context, int thread, int tensor, StateKind kind, const Region *region,
                       float *values);
/* Reads and checks every frame. */
Status checkpoint_verify(Checkpoint *checkpoint);

/* The most that one reading thread allocates. */
int64_t checkpoint_reader_bytes(void);
