/* What a step takes at least, by step_time.h's model, in a few microseconds.
 *
 * It counts the units' own work, a companion's too, a pipeline's filling and draining, offloaded
 * activations, and the gathers, one reduction and the update of what trains. It lays nothing out
 * for itself.
 */
#pragma once

#include "engine/plan/floors/unit_costs.h"

/* It starts zeroed but for the first. */
typedef struct {
    UnitCosts *costs;
    UnitCosts companion_costs;
    Memo rates, ends;
    struct Trained *trained;
} TimeFloor;

/* The strategy must be decided. */
double time_floor(TimeFloor *floor, const TrainerConfig *config);
/* Another floor, which is the closer where a pipeline's unequal stages hold each other up. It plays
 * the lists of actions, once for all ways to shard and offload. */
double time_floor_played(TimeFloor *floor, const TrainerConfig *config);
/* For its mesh with any micro-batch up to its own, and as much recomputation or more. */
double time_floor_of_mesh(TimeFloor *floor, const TrainerConfig *config);
void time_floor_free(TimeFloor *floor);
