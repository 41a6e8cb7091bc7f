/* The sliding window and the layers that it applies to, as config.json spells them. */
#pragma once

#include "models/config/config.h"

/* The configuration's family and layers must be set. */
Status window_config_read(const json_t *json, ModelConfig *config);
void window_config_write(const ModelConfig *config, json_t *json);
