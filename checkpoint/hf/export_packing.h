/* What a packed export may hold, and what its config.json says of that. Every compressible tensor
 * is packed, and nothing else is. */
#pragma once

#include "checkpoint/hf/export_request.h"

/* Refuses what the compressed-tensors layout cannot hold, or transformers would not compute. */
Status export_check_packable(const ModelConfig *config, const TensorTable *table,
                             const Compression *compression);

/* Of a compression that is packable. */
PackedScheme export_packed_scheme(const Compression *compression);
/* Whether vLLM has kernels for it on a GPU. */
bool export_packed_suits_vllm(const PackedScheme *scheme);

/* The quantization_config of a model that has `packed` weights. The caller releases it. */
json_t *export_packed_config(const ExportedModel *model);
