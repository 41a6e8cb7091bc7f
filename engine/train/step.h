/* One training step, from the loader to the update. It only queues work on the device. */
#pragma once

#include "engine/train/trainer.h"

typedef struct {
    int64_t number; /* from 1 */
    StepSize size;
    double lr;
    Loader *loader;
} Step;

/* Where the caller gets its turn. Either may be NULL. */
typedef struct {
    /* Setting `stop` drops the step, which has then changed no weight. */
    Status (*before_micro_batch)(void *context, int64_t micro_batch, bool *stop);
    /* The result of the step RESULT_SLOTS earlier must have been read when this returns. */
    Status (*before_update)(void *context);
    void *context;
} StepHooks;

/* Unless it is `stopped`, trainer_step_end() and trainer_result() then tell of it. */
Status step_run(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped);

/* Takes a pass that has begun through all that comes before the head. Evaluation and generation
 * use it too. */
HeadInput step_forward(ShardedModel *model, const Pass *pass);
