/* Where to cut a model's units into a pipeline's stages.
 *
 * The slowest stage is made as fast as it can be, which with one chunk is the slowest rank too.
 * Within that the stages are made even, and with chunks units then move off the slowest rank while
 * that helps. Of equal splits it takes the one with the fewest units early, since early ranks hold
 * the most passes. It is whole-number arithmetic, so every rank finds the same split.
 */
#pragma once

#include "shard/parallel/stages.h"

/* `costs` has one for each unit, and none is negative. There are at most as many stages as units,
 * and the embedding is a stage by itself only if every unit is. */
Stages stage_split(const int64_t *costs, int units, int ranks, int chunks);
