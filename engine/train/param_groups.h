/* How each tensor is trained and kept: whether it is frozen, its parameter group, that group's
 * optimizer, and the weight decay and rate that flags give to tensors of some names. */
#pragma once

#include "base/path.h"
#include "engine/telemetry/report.h"
#include "engine/train/optimizers/optimizer.h"
#include "models/config/config.h"
#include "shard/parallel/param_group.h"

typedef struct {
    double weight_decay, lr_factor;
} ParamOptions;

/* What keeps tensors in groups apart that are trained and stored alike. */
typedef enum {
    SORT_USUAL,
    SORT_EXPERTS, /* which are sharded over other ranks than the rest */
    SORT_BUFFERS,
    SORT_FP32_BUFFERS, /* whatever the precision */
    SORT_COUNT,
} TensorSort;

typedef struct {
    int count;
    const Optimizer *optimizers[MAX_PARAM_GROUPS]; /* NULL for a group that is frozen */
    Storage storage[MAX_PARAM_GROUPS];
    TensorSort sorts[MAX_PARAM_GROUPS];
    int *group_of;         /* by tensor */
    ParamOptions *options; /* by tensor */
} ParamGrouping;

/* Patterns are as tensor_patterns.h has them, and one that has no effect is refused.
 *
 * Without an adapter every tensor trains, and with one only its own do. `freeze` takes tensors from
 * those, and `train_also` then adds some. Each rule is PATTERN=X, and the last that matches wins.
 */
typedef struct {
    const Optimizer *optimizer; /* NULL freezes all, for a model that is only run */
    bool has_adapter;
    bool nf4; /* for the blocks' matrices that are frozen, and that the base model holds */
    Names freeze, train_also;
    double weight_decay; /* of matrices */
    Names weight_decay_rules, lr_factor_rules;
} GroupingRules;

/* Frozen tensors stay in the base model if there is an adapter or NF4. Otherwise checkpoints hold
 * them too, and need no base. Free the groups even if this fails. */
Status param_groups_make(const GroupingRules *rules, const TensorTable *table,
                         ParamGrouping *groups);
void param_groups_free(ParamGrouping *groups);

/* The one that the rules asked for, or NULL if nothing trains. */
static inline const Optimizer *param_groups_optimizer(const ParamGrouping *groups) {
    return groups->optimizers[0];
}

static inline bool param_groups_train(const ParamGrouping *groups, int tensor) {
    return groups->optimizers[groups->group_of[tensor]] != NULL;
}

static inline Storage param_groups_storage(const ParamGrouping *groups, int tensor) {
    return groups->storage[groups->group_of[tensor]];
}

static inline bool param_group_has_buffers(const ParamGrouping *groups, int group) {
    return groups->sorts[group] >= SORT_BUFFERS;
}

/* That a group's weights have in a run of that precision. */
static inline DType param_group_dtype(const ParamGrouping *groups, int group, DType precision) {
    return groups->sorts[group] == SORT_FP32_BUFFERS ? DTYPE_F32 : precision;
}

/* Whether the head is the embedding and any of it trains, as MeshShape asks. */
bool param_groups_train_tied(const ParamGrouping *groups, const TensorTable *table);
/* Buffers do not count. */
bool param_groups_freeze_any(const ParamGrouping *groups);
/* Whether checkpoints leave some tensors to the base model. */
bool param_groups_need_base(const ParamGrouping *groups);
int64_t param_groups_trained_elements(const ParamGrouping *groups, const TensorTable *table);
/* Those of them whose optimizer keeps Adam's two moments. */
int64_t param_groups_adam_elements(const ParamGrouping *groups, const TensorTable *table);
/* 2 × the parameters in matmuls for the forward pass, and as much again for each of the two
 * gradients that is computed; and the causal half of attention. */
TokenFlops param_groups_flops(const ParamGrouping *groups, const ModelConfig *config,
                              const TensorTable *table);
/* The part of that in all blocks but the first and the last. */
TokenFlops param_groups_inner_flops(const ParamGrouping *groups, const ModelConfig *config,
                                    const TensorTable *table);
/* The same for each unit, where a tied head's are the head's. The caller frees them. */
TokenFlops *param_groups_unit_flops(const ParamGrouping *groups, const ModelConfig *config,
                                    const TensorTable *table);
/* The lowest unit with a tensor that trains, or the count of units. */
int param_groups_lowest_trained(const ParamGrouping *groups, const TensorTable *table);
/* What trains, in words. */
Path param_groups_summary(const ParamGrouping *groups, const ModelConfig *config,
                          const TensorTable *table);
