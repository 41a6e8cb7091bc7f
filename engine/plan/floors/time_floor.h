/* What a step takes at least, by step_time.h's model, in a microsecond or so.
 *
 * It counts the units' own work, and a pipeline's filling and draining. It leaves out gathers,
 * reductions, offloading, messages and the update, so that one pricing of the units serves every
 * shard group and every pipeline.
 */
#pragma once

#include "engine/plan/floors/memo.h"
#include "engine/plan/time/step_time.h"

/* It starts zeroed but for the first two, and serves configurations that differ only in their
 * strategies. */
typedef struct {
    const Hardware *hardware;
    int node_ranks;
    Memo units, stages;
} TimeFloor;

/* The strategy must be decided. */
double time_floor(TimeFloor *floor, const TrainerConfig *config);
void time_floor_free(TimeFloor *floor);
