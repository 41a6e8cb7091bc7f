/* What a row of a micro-batch takes in a model's units, and the stages that those are cut into. One
 * layout's figures serve every shard group, every pipeline and several micro-batches. */
#pragma once

#include "engine/plan/floors/memo.h"
#include "engine/plan/time/prices.h"
#include "engine/train/config.h"

typedef struct {
    double forward, backward; /* seconds, with the exchanges of activations */
} Work;

/* No row takes less. */
typedef struct {
    int64_t kept_bytes; /* that a block keeps for its backward pass */
    double update[2];   /* seconds for an element that trains, without offloading and with it */
    Work before[];      /* for each unit and for the end, the sum over all units before it */
} RowCosts;

/* It starts zeroed but for the first two, and serves configurations that differ only in their
 * strategies, which must be decided. */
typedef struct {
    const Hardware *hardware;
    int node_ranks;
    Memo rows, stages;
} UnitCosts;

Prices unit_costs_prices(const UnitCosts *costs, const TrainerConfig *config);
const RowCosts *unit_costs_of_row(UnitCosts *costs, const TrainerConfig *config);
const Stages *unit_costs_stages(UnitCosts *costs, const TrainerConfig *config);
void unit_costs_free(UnitCosts *costs);

/* The blocks of a stage that a backward pass reaches. */
int unit_costs_backward_blocks(const RowCosts *row, const TensorTable *table, Stage stage);
/* Those whose activations go to the host, of one of `passes` in flight. */
int unit_costs_offloaded_blocks(const Strategy *strategy, int blocks, int passes);

/* Whether the blocks' gradients add up whole, and are reduced once a step. */
static inline bool unit_costs_reduce_once(const TrainerConfig *config) {
    return config->strategy.pipeline > 1 && !config->strategy.reshard_after_forward &&
           config->gradient_dtype == DTYPE_F32;
}
