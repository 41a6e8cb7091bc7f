/* How each tensor is trained: its parameter group, that group's optimizer, and the weight decay and
 * rate that --weight-decay-for and --lr-factor give to tensors of some names. */
#pragma once

#include "base/path.h"
#include "engine/train/optimizers/optimizer.h"
#include "shard/parallel/param_group.h"

typedef struct {
    double weight_decay, lr_factor;
} ParamOptions;

typedef struct {
    int count;
    const Optimizer *optimizers[MAX_PARAM_GROUPS]; /* NULL for a group that is frozen */
    int *group_of;                                 /* by tensor; NULL puts them all in the first */
    ParamOptions *options;                         /* by tensor */
} ParamGrouping;

#define ALL_FROZEN ((ParamGrouping){.count = 1})

/* Each rule is PATTERN=X, with a glob on the names in Hugging Face's files and in
 * named_parameters(). The last that matches wins, and one that matches no tensor is refused. */
typedef struct {
    const Optimizer *optimizer;
    double weight_decay; /* of matrices */
    Names weight_decay_rules, lr_factor_rules;
} GroupingRules;

/* Free the groups even if this fails. */
Status param_groups_make(const GroupingRules *settings, const TensorTable *table,
                         ParamGrouping *groups);
void param_groups_free(ParamGrouping *groups);
