/* manifest.json, which is written last and says what a checkpoint holds. */
#pragma once

#include "base/json.h"
#include "checkpoint/sharded/format.h"
#include "shard/parallel/param_group.h"

/* Adds the format, the tensors, the files and a checksum to `description`, and writes and syncs it.
 */
Status manifest_write(const char *folder, const json_t *description, const ParamGroup *groups,
                      const ShardSummary *shards, int shard_count);

/* Checks the checksum and the format. Sets `too_new` where the failure is only that a later version
 * wrote it. */
Status manifest_read(const char *folder, json_t **manifest, bool *too_new);

/* Atomically sets some keys of a committed checkpoint's manifest, and releases `changes`. A key
 * that is null there is removed. Readers' locks do not carry over to the new file. */
Status manifest_amend(const char *folder, json_t *changes);

Status manifest_shard(const json_t *manifest, int index, ShardSummary *summary);

typedef struct {
    const char *names[MAX_STATE_SLOTS]; /* they last as long as the manifest */
    int count;
} SlotNames;

/* Of an entry in the list of tensors. A list that is not valid gives none. */
SlotNames manifest_slots(const json_t *entry);
Storage manifest_storage(const json_t *entry);
