/* What rank 0 of a layout needs at least, from the layouts that a search has counted already.
 *
 * A rank's memory has two parts. That of its passes does not depend on how the state is sharded or
 * kept, and that of its state does not depend on the micro-batch or on what the passes keep. So one
 * layout's count serves many others. Where neither part has been counted, the state's shards, the
 * libraries' allowance and the activations that blocks keep stand in.
 */
#pragma once

#include "engine/plan/floors/unit_costs.h"

typedef struct {
    int64_t device, host;
} Bytes;

/* It starts zeroed but for the first. */
typedef struct {
    UnitCosts *costs;
    Memo passes, states, whole_states, pass_counts, libraries;
} MemoryFloor;

/* From the cheapest to the closest. The last is exact. */
typedef enum { COUNT_NOTHING_MORE, COUNT_PASSES, COUNT_BOTH } Counting;

/* The strategy must be decided. It lays out what `counting` asks for and it does not know yet. */
Bytes memory_floor(MemoryFloor *floor, const TrainerConfig *config, Counting counting);
/* For its weights, gradients, optimizer state and libraries alone, whatever else the strategy says.
 */
Bytes memory_floor_of_shards(MemoryFloor *floor, const TrainerConfig *config);
/* By the stand-ins alone, which never grow as a setting saves more. */
int64_t memory_floor_on_device(MemoryFloor *floor, const TrainerConfig *config);
void memory_floor_free(MemoryFloor *floor);
