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
    void *weights;                /* to be rounded from the masters; NULL if they are the masters */
    const void *gradient;         /* before it is multiplied by step->gradient_scale */
    const StepState *step;        /* nothing may change if it says to skip */
    OptimizerSettings settings;
    double lr, weight_decay;
    Rounding rounding;
    void *workspace;
} OptimizerInput;

/* All is queued on STREAM_COMPUTE. A rule that needs whole tensors, for their norms or to multiply
 * them, has all four functions: a step then prepares every piece, combines once, and updates every
 * piece. One that works element by element has the last alone. */
typedef struct {
    const char *name;
    const char *slots[MAX_OPTIMIZER_SLOTS]; /* they start at zero; NULL past the last */
    int64_t (*workspace_bytes)(const State *state);
    void (*prepare)(const OptimizerInput *input);
    /* It may use the mesh's collectives, and overwrite the gradients. */
    void (*combine)(const State *state, void *workspace);
    void (*update)(const OptimizerInput *input);
} Optimizer;

extern const Optimizer adamw_optimizer;
