/* PEFT's adapter_config.json. A key that changes what the adapter computes is honoured or refused.
 */
#pragma once

#include "base/json.h"
#include "models/config/lora_config.h"

/* The rank, alpha, dropout and scaling. Which modules are adapted is left to the weights' file. */
Status peft_config_read(const json_t *json, LoraConfig *lora);

/* Once the targets are known: the sizes that rank_pattern and alpha_pattern give stacks of experts.
 */
Status peft_config_read_patterns(const json_t *json, const TensorTable *plain, LoraConfig *lora);

/* Whether a list of modules under that key, such as modules_to_save, names `module`. */
bool peft_config_lists(const json_t *json, const char *key, const char *module);
/* The ids for a module in trainable_token_indices, or NULL. A bare list is the embedding's. */
const json_t *peft_config_tokens(const json_t *json, const char *module, bool is_embedding);
