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
    return strcmp(module.text, table->head_module) == 0 ? path_format(HEAD_MODULE) : module;
}

/* The name in the file, with `under` after the module. A part keeps its "[q]". */
static inline Path peft_name(const TensorTable *table, const Tensor *tensor, const char *under) {
    return path_format(PEFT_PREFIX "%s.%s%s", peft_module(table, tensor).text, under,
                       tensor->name + tensor_module_length(peft_owner(table, tensor)) + 1);
}
