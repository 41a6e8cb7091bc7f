/* How much of a model a token goes through. */
#pragma once

#include "base/path.h"
#include "models/config/config.h"
#include "shard/parallel/tensor_table.h"

/* All of a tensor's elements or, of a stack of experts, those of as many as a token chooses. */
int64_t tensor_active_elements(const ModelConfig *config, const Tensor *tensor);
/* Without an adapter's. */
int64_t model_active_parameters(const ModelConfig *config, const TensorTable *table);
/* "7.62B parameters", or "30.5B parameters (3.35B active)". */
Path model_size_text(const ModelConfig *config, const TensorTable *table);
