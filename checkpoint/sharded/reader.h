/* Reading a checkpoint by logical tensor, whatever layout wrote it. Only the frames that a region
 * touches are read, and each is verified as it is. Damage is ERROR_INPUT, with the file named. */
#pragma once

#include "checkpoint/sharded/cursor.h"
#include "checkpoint/sharded/manifest.h"
#include "models/config/config.h"

typedef struct {
    Path folder;
    File pin; /* a shared lock on the manifest, which keeps retention away */
    json_t *manifest;
    bool too_new; /* after a failed open: a later version wrote it */
    int64_t step;
    ModelConfig config;
    TensorTable table;

    /* After checkpoint_index(). */
    SlotNames *slots; /* by tensor */
    Frame *frames;    /* by tensor, then slot */
    int64_t frame_count;
    int64_t *starts; /* [tensors · MAX_STATE_SLOTS + 1]: where each one's frames begin */
    Cursor *cursors;
    int cursor_count;
} Checkpoint;

/* Reads the manifest alone. Close the checkpoint even if this fails. */
Status checkpoint_open(const char *folder, Checkpoint *checkpoint);
/* Reads the shard files' footers, checks that they cover every tensor, and readies `threads` to
 * read. */
Status checkpoint_index(Checkpoint *checkpoint, int threads);
void checkpoint_close(Checkpoint *checkpoint);

bool checkpoint_has_slot(const Checkpoint *checkpoint, int tensor, const char *slot);
/* A StateSource on a Checkpoint. */
Status checkpoint_read(void *context, int thread, int tensor, const char *slot,
                       const Region *region, float *values);
/* Reads and checks every frame. */
Status checkpoint_verify(Checkpoint *checkpoint);
