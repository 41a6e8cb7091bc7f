/* A run's mesh as its checkpoints record it, under the manifest's key "layout". No tensor is read
 * by it: it is for people, and for a later launch that leaves the mesh on auto.
 *
 * The keys "ranks", "replicate", "shard" and "tensor" are always there. Each of "context",
 * "pipeline", "chunks" and "expert" is left out where it is 1.
 */
#pragma once

#include "base/json.h"
#include "engine/train/config.h"

/* The strategy must be decided. */
json_t *recorded_layout_of(const TrainerConfig *config);
/* "2 pipeline x 1 replicate x 4 shard x 2 tensor": the axes, outermost first. */
Path recorded_layout_axes(const json_t *layout);
/* Gives each axis of `strategy` that is AUTO, the shard aside, its recorded size. False, with
 * nothing changed, if the record is of other ranks or contradicts an axis that is given. */
bool recorded_layout_adopt(const json_t *layout, int ranks, Strategy *strategy);
