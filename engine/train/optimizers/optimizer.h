/* An optimizer: the state that it keeps for each parameter, and the rule that updates it. Sharding,
 * offload, clipping and checkpoints are not its business. */
#pragma once

#include "shard/parallel/param_group.h"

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

/* The parameter groups that one optimizer trains. Some may have nothing on this rank. */
typedef struct {
    const State *items[MAX_PARAM_GROUPS];
    int count;
} OptimizerStates;

/* A bit for each slot. Of an offloaded state, only these come up and go down. */
typedef struct {
    unsigned reads, writes;
} SlotUse;

#define EVERY_SLOT (~0u)

/* All is queued on STREAM_COMPUTE. A rule that needs whole tensors, for their norms or to multiply
 * them, has a workspace: a step then begins, prepares every piece, combines once, and updates every
 * piece. One that works element by element has only update(). Any other function may be NULL. */
typedef struct Optimizer Optimizer;
struct Optimizer {
    const char *name;
    const char *slots[MAX_OPTIMIZER_SLOTS]; /* they start at zero; NULL past the last */
    SlotUse prepares, updates;
    /* A rule that is only for some tensors says which, and what trains the others. */
    bool (*takes)(const TensorTable *table, const Tensor *tensor);
    const Optimizer *others;
    bool trades; /* each rank of a pipeline's stage sends to each other, in GROUP_WORLD */

    /* Gives the workspace, which is host memory and leads to buffers from the arena. */
    void *(*lay_out)(const OptimizerStates *states, Arena *arena);
    void (*free)(void *workspace);
    void (*begin)(void *workspace);
    void (*prepare)(const OptimizerInput *input);
    /* Every rank calls it, so it may use the mesh's collectives. */
    void (*combine)(void *workspace);
    void (*update)(const OptimizerInput *input);
};

extern const Optimizer adamw_optimizer, lamb_optimizer, muon_optimizer;

/* AdamW's operation on a piece, for the rules that share its slots. */
AdamW adamw_operation(const OptimizerInput *input);
