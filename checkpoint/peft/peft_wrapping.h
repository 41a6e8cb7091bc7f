/* The adapter of a text model within a wrapper, whose names have the wrapper's language_model. */
#pragma once

#include "checkpoint/safetensors/carried.h"
#include "shard/parallel/tensor_table.h"

/* Gives an adapter_config.json the wrapper's names, and keeps short ones off its towers. */
void peft_wrap_config(const TensorTable *table, json_t *config);
/* Gives an adapter_config.json and the entries of its weights the text model's own names. */
void peft_unwrap(const TensorTable *table, json_t *config, json_t **entries);

/* Of an adapter's tensors outside the text model. PEFT puts LoRA on a tower whose modules are named
 * like the text model's, and training on text leaves B at 0. Anything more is refused. */
Status peft_check_towers(const Carried *outside);
