/* Reading a checkpoint by logical tensor, whatever layout wrote it. Only the frames that a region
 * touches are read, and each is verified as it is. Damage is ERROR_INPUT, with the file named. */
#pragma once

#include "checkpoint/sharded/cursor.h"
#include "checkpoint/sharded/manifest.h"
#include "checkpoint/sharded/manifest_compression.h"
#include "models/config/config.h"

typedef struct {
    Path folder;
    File pin; /* a shared lock on the manifest, which keeps retention away */
    json_t *manifest;
    bool too_new; /* after a failed open: a later version wrote it */
    int64_t step;
    ModelConfig config;
    TensorTable table;           /* it has values only of the tensors in STORAGE_OWN */
    SlotNames *slots;            /* by tensor */
    SavedCompression compressed; /* which checkpoint_read() does not apply */

    /* After checkpoint_index(). */
    Frame *frames; /* by tensor, then slot */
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

/* What it says of the model that holds its other tensors; NULL if it has them all. */
static inline json_t *checkpoint_base(const Checkpoint *checkpoint) {
    return json_present(checkpoint->manifest, BASE_KEY);
}

/* Whether it lies over a base model, as an adapter does even if every tensor trains. */
static inline bool checkpoint_is_partial(const Checkpoint *checkpoint) {
    return checkpoint_base(checkpoint) || checkpoint->config.lora.rank;
}

/* Whether it has an optimizer's state for the tensor. */
bool checkpoint_trains(const Checkpoint *checkpoint, int tensor);
bool checkpoint_has_slot(const Checkpoint *checkpoint, int tensor, const char *slot);
/* A StateSource on a Checkpoint. */
Status checkpoint_read(void *context, int thread, int tensor, const char *slot,
                       const Region *region, float *values);
/* Reads and checks every frame. */
Status checkpoint_verify(Checkpoint *checkpoint);
