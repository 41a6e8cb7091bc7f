/* A model's configuration as Hugging Face's config.json has it. */
#pragma once

#include "base/json.h"
#include "models/config/config.h"

/* Reads the spellings of transformers 4 and 5. A setting that would change the result and is not
 * supported is refused by name. */
Status model_config_from_json(const json_t *json, ModelConfig *config);
/* In a form that both versions read alike. */
json_t *model_config_to_json(const ModelConfig *config);
