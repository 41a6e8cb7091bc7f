/* Which of a model's matrices and tokens its LoRA adapter covers. */
#pragma once

#include "base/path.h"
#include "models/config/config.h"
#include "shard/parallel/tensor_table.h"

/* The configuration of the model alone, as an export that merges the adapter has it. */
ModelConfig model_without_adapter(const ModelConfig *config);

/* The module of a plain tensor, such as model.layers.0.mlp.up_proj. */
Path tensor_module(const Tensor *tensor);
/* PEFT's rule for a name in a list of modules: it is the whole path, or its end after a dot. */
bool module_is_named(const char *module, const char *name);

/* Whether LoRA can be put on a tensor of a table without an adapter. Of a fused one, it is the
 * first part that stands for all. */
bool adapter_can_target(const TensorTable *table, const Tensor *tensor);
/* Whether transformers holds such a tensor outside any nn.Linear, so that PEFT adapts it as one of
 * its `target_parameters`: a stack of experts, or a router. */
bool adapter_target_is_parameter(const Tensor *tensor);
/* The first of those that has LoRA, or NULL. */
const Tensor *adapter_first_parameter(const LoraConfig *lora, const TensorTable *table);
/* Whether PEFT takes the modules that these were under transformers 4 to mean them still. */
bool adapter_follows_old_modules(const TensorTable *table);
void adapter_add_target(LoraConfig *lora, const Tensor *tensor);
/* Where gate and up were named as two modules, PEFT gives their one pair twice the rank and alpha.
 */
void adapter_double_gate_up(LoraConfig *lora);
int adapter_target_count(const LoraConfig *lora);

/* Gives a token the next row. Fails on a token that has one, and where they are too scattered. */
Status adapter_add_token(LoraConfig *lora, int64_t id);
/* The row of a token, or -1. */
int64_t adapter_token_row(const LoraConfig *lora, int64_t id);
/* The token of a row. */
int64_t adapter_row_token(const LoraConfig *lora, int64_t row);
