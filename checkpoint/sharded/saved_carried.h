/* A run's copy of the tensors that it carries, so that it can be exported without its source.
 *
 * It is one safetensors file, written once when the run begins. Each checkpoint has a hard link to
 * it where the file system has those, and otherwise a copy, with its size and checksum under the
 * manifest's optional key "carried". A checkpoint that names a base model leaves them to that. */
#pragma once

#include "checkpoint/safetensors/carried.h"
#include "checkpoint/sharded/reader.h"

/* Zeroed, there is none. It holds pointers into itself, so it stays where it was opened. */
typedef struct {
    WeightFiles files;
    Carried carried;
    uint64_t checksum;
} SavedCarried;

/* A checkpoint's, if it has one, which is read through and checked. Damage is ERROR_INPUT, with the
 * file named. Close it even if any of these fails. */
Status saved_carried_open(const Checkpoint *checkpoint, SavedCarried *saved);
/* Makes the run's own, in its folder of checkpoints: of tensors in any files, or of another. */
Status saved_carried_write(const Carried *carried, const char *checkpoints, SavedCarried *saved);
Status saved_carried_adopt(const SavedCarried *other, const char *checkpoints, SavedCarried *saved);
void saved_carried_close(SavedCarried *saved);

/* Puts it into a checkpoint's folder, and lists it in the manifest's `description`. */
Status saved_carried_save(const SavedCarried *saved, const char *folder, json_t *description);
Status saved_carried_verify(const Checkpoint *checkpoint);
