/* Runs a rank's list of actions: a training step, from the loader to the update, or the forward
 * passes of an evaluation. It only queues work on the device. */
#pragma once

#include "engine/train/step.h"

/* Where the caller gets its turn. An evaluation has no update. */
typedef struct {
    /* Called before this rank's first action of each micro-batch, in their order. Setting `stop`
     * drops that micro-batch, all later ones and the update, so the step changes no weight. Every
     * rank must stop at the same one. */
    Status (*before_micro_batch)(void *context, int64_t micro_batch, bool *stop);
    /* The result of the step RESULT_SLOTS earlier must have been read when this returns. */
    Status (*before_update)(void *context);
    void *context;
} StepHooks;

/* Unless it is `stopped`, trainer_step_end() and trainer_result() then tell of the step. */
Status executor_train(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped);
/* Takes a step that is forward only, and adds its scores to the trainer's. */
Status executor_evaluate(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped);
