/* The model that a manifest describes: its config.json, and what that has no place for. */
#pragma once

#include "base/json.h"
#include "models/config/config.h"
#include "shard/parallel/tensor_table.h"

/* Adds the adapter and the growth of the vocabulary, if there are any. */
void manifest_model_describe(const ModelConfig *config, const TensorTable *table,
                             json_t *description);

/* The table says where each tensor is stored. Free it even if this fails. */
Status manifest_model_read(const json_t *manifest, ModelConfig *config, TensorTable *table);
