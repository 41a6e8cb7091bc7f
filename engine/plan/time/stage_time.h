/* The seconds that one stage's actions take: its units' work, and as much of the gathers,
 * reductions and offloading beside it as shows. */
#pragma once

#include "engine/plan/time/state_time.h"
#include "engine/train/pipeline/compute_order.h"
#include "engine/train/trainer.h"

typedef struct StageTime {
    Seconds first_forward; /* the step's first, which finds nothing gathered */
    Seconds actions[DIRECTIONS];
    double messages[DIRECTIONS]; /* that those send */
    double drain;                /* the reductions that are left after its last backward pass */
    double tied;                 /* then the sum of a tied embedding's two gradients */
    Seconds update;
} StageTime;

/* Lays out rank 0 without a device, as if it had all units. The ranks of a pipeline differ only in
 * those, so its model serves for every stage. It has no companion. The caller frees the trainer. */
void stage_time_lay_out(Trainer *trainer, const TrainerConfig *config);

StageTime stage_time(const Prices *prices, const ShardedModel *model, const Stages *stages,
                     int stage, int64_t micro_batches);
