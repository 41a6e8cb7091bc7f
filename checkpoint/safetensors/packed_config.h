/* The quantization_config of a model in the compressed-tensors layout. */
#pragma once

#include "checkpoint/safetensors/packed.h"

#define PACKED_METHOD "compressed-tensors"

/* Refuses by name whatever a PackedScheme cannot say. Which matrices are packed is left to the
 * files, so all the config_groups must have one scheme. */
Status packed_config_read(const json_t *settings, PackedScheme *scheme);
/* For every linear layer but those that `ignore` lists, which it takes over. */
json_t *packed_config_write(const PackedScheme *scheme, json_t *ignore);
