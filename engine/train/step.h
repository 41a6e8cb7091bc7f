/* The parts of a training step: a stage's forward pass, its backward pass, and the update. They
 * only queue work on the device, and executor.h puts them in order. */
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

/* One FORWARD or BACKWARD of a list, whose micro-batch the feed has. */
typedef struct {
    const Action *action;
    Stage stage;
    Pass *pass;
    HeadInput *kept;          /* from its forward pass to its backward pass */
    CompanionPass *companion; /* the same for that, or NULL where it does not run */
    void *received;           /* its message; NULL where it starts from an end of the model */
    bool adjoins; /* no other pass runs between this stage's forward and backward passes */
} Task;

/* What the feed is to drop of one of its micro-batches. An evaluation drops nothing. */
Dropping step_dropping(const Trainer *trainer, const Step *step, int64_t micro_batch);

/* Each opens the buffer of any message that it writes, and leaves it to the caller to close. */
void step_companion_forward(Trainer *trainer, const Step *step, const Task *task);
void step_forward(Trainer *trainer, const Step *step, const Task *task);
void step_backward(Trainer *trainer, const Step *step, const Task *task);
void step_update(Trainer *trainer, const Step *step);

/* Takes a pass that has begun through all that comes before the head of a model of one stage. */
HeadInput step_forward_whole(ShardedModel *model, const Pass *pass);
