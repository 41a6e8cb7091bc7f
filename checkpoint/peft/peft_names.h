/* What PEFT calls a model's modules and an adapter's tensors. */
#pragma once

#include "checkpoint/hf/hf_layout.h"
#include "models/adapter.h"

/* Before every name in its file. */
#define PEFT_PREFIX "base_model.model."
/* PEFT wraps a module that it adapts, so the module's own tensors are further down. */
#define PEFT_UNDER_LORA "base_layer."
#define PEFT_UNDER_TOKENS "token_adapter.base_layer."
#define PEFT_TOKEN_ROWS "token_adapter.trainable_tokens_delta"

/* The plain tensor that this one is or adapts. */
static inline const Tensor *peft_owner(const TensorTable *table, const Tensor *tensor) {
    return tensor->kind == TENSOR_PLAIN ? tensor : &table->tensors[tensor->adapts];
}

/* A tensor's module, as it is in memory. */
static inline Path peft_module(const TensorTable *table, const Tensor *tensor) {
    Path module = tensor_module(peft_owner(table, tensor));
    return strcmp(module.text, table->head_module) == 0 ? path_format("%s", hf_head_module(table))
                                                        : module;
}

/* PEFT wraps the experts' module once for each stack that it adapts, gate and up's first. This many
 * wrappers lie around a tensor of that module, or around the one that an adapter's belongs to. */
static inline int peft_wrappers(const LoraConfig *lora, const TensorTable *table,
                                const Tensor *tensor) {
    const Tensor *owner = peft_owner(table, tensor);
    int count = 0;
    for (const Tensor *stack = table->tensors; stack < table->tensors + table->count; stack++)
        count += stack->unit == owner->unit && stack->stack && adapter_can_target(table, stack) &&
                 lora_adapts(lora, stack) && (tensor == owner || stack > owner);
    return count;
}

/* What follows the module in the file's name. A part keeps its "[q]". */
static inline Path peft_leaf(const LoraConfig *lora, const TensorTable *table,
                             const Tensor *tensor) {
    const Tensor *owner = peft_owner(table, tensor);
    const char *leaf = tensor->name + tensor_module_length(owner) + 1;
    if (!owner->stack)
        return path_format("%s", leaf);
    return path_format("%.*s%s", peft_wrappers(lora, table, tensor) * (int)strlen(PEFT_UNDER_LORA),
                       PEFT_UNDER_LORA PEFT_UNDER_LORA,
                       tensor == owner ? leaf : strchr(leaf, '.') + 1);
}

/* The name in the file, with `under` after the module. */
static inline Path peft_name(const LoraConfig *lora, const TensorTable *table, const Tensor *tensor,
                             const char *under) {
    return path_format(PEFT_PREFIX "%s.%s%s", peft_module(table, tensor).text, under,
                       peft_leaf(lora, table, tensor).text);
}
