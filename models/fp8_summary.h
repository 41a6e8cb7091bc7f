/* Which of a model's layers take FP8, in words. */
#pragma once

#include "base/path.h"
#include "models/config/config.h"
#include "shard/parallel/mesh.h"

/* Names those that stay in bf16 on this mesh. */
Path fp8_summary(const ModelConfig *config, const Mesh *mesh);

/* Refuses a model in which all of them would. */
Status fp8_check_has_effect(const ModelConfig *config, const Mesh *mesh);
/* Refuses a model whose weights or activations are quantised as it runs. */
Status fp8_check_unquantised(const ModelConfig *config);
