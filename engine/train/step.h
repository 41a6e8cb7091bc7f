/* One training step, from the loader to the update, or the forward passes of an evaluation. It only
 * queues work on the device. */
#pragma once

#include "engine/train/trainer.h"

typedef struct {
    int64_t number; /* from 1 */
    StepSize size;
    double lr;
    Loader *loader;
    bool document_mask; /* attention stays within the micro-batches' documents */
    bool forward_only;  /* it is an evaluation, which has no number or rate */
} Step;

/* Where the caller gets its turn. Either may be NULL. */
typedef struct {
    /* Called before this rank's first action of each micro-batch, in their order. Setting `stop`
     * drops that micro-batch, all later ones and the update, so the step changes no weight. Every
     * rank must stop at the same one. */
    Status (*before_micro_batch)(void *context, int64_t micro_batch, bool *stop);
    /* The result of the step RESULT_SLOTS earlier must have been read when this returns. */
    Status (*before_update)(void *context);
    void *context;
} StepHooks;

/* Unless it is `stopped`, trainer_step_end() and trainer_result() then tell of it. */
Status step_run(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped);
/* Takes a step that is forward only, and adds its scores to the trainer's. */
Status step_evaluate(Trainer *trainer, const Step *step, const StepHooks *hooks, bool *stopped);

/* Takes a pass that has begun through all that comes before the head of a model of one stage. */
HeadInput step_forward(ShardedModel *model, const Pass *pass);
