/* --weight-decay-for and --lr-factor: what AdamW does differently to tensors of some names. */
#pragma once

#include "engine/cli/options/options.h"
#include "shard/parallel/tensor_table.h"

typedef struct {
    double weight_decay, lr_factor;
} TensorRule;

/* Fills one rule for each tensor. Patterns are globs on the names in Hugging Face's files and in
 * named_parameters(). The last that matches wins, and one that matches no tensor is refused. */
Status tensor_rules_make(const Options *options, const TensorTable *table, TensorRule *rules);
