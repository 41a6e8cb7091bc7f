/* What rank 0 of a layout needs at least, from the layouts that a search has counted already.
 *
 * A rank's memory has two parts. That of its passes does not depend on how the state is sharded or
 * kept, and that of its state does not depend on the micro-batch or on what the passes keep. So one
 * layout's count serves many others.
 */
#pragma once

#include "engine/plan/floors/memo.h"
#include "engine/train/config.h"

typedef struct {
    int64_t device, host;
} Bytes;

/* It starts zeroed, and serves configurations that differ only in their strategies. */
typedef struct {
    Memo passes, states, whole_states;
} MemoryFloor;

/* From the cheapest to the closest. The last is exact. */
typedef enum { COUNT_NOTHING_MORE, COUNT_PASSES, COUNT_BOTH } Counting;

/* The strategy must be decided. It lays out what `counting` asks for and it does not know yet. */
Bytes memory_floor(MemoryFloor *floor, const TrainerConfig *config, Counting counting);
void memory_floor_free(MemoryFloor *floor);
