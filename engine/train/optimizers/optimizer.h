/* An optimizer: the state that it keeps for each parameter, and the rule that updates it. Sharding,
 * offload, clipping and checkpoints are not its business. */
#pragma once

#include "shard/parallel/state.h"

typedef struct {
    double beta1, beta2, epsilon;
} OptimizerSettings;

/* A part of one tensor, all on the device. */
typedef struct {
    const State *state;
    Piece piece;
    void *slots[MAX_STATE_SLOTS]; /* its master weights, and then the optimizer's own slots */
    Bf16 *weights;                /* to be rounded from the masters; NULL if they are the masters */
    const void *gradient;         /* before it is multiplied by step->gradient_scale */
    const StepState *step;        /* nothing may change if it says to skip */
    OptimizerSettings settings;
    double lr, weight_decay;
    Rounding rounding;
} OptimizerInput;

typedef struct {
    const char *name;
    const char *slots[MAX_OPTIMIZER_SLOTS];      /* they start at zero; NULL past the last */
    void (*update)(const OptimizerInput *input); /* queues on STREAM_COMPUTE */
} Optimizer;

extern const Optimizer adamw_optimizer;
