/* Published model shapes, by short names. */
#pragma once

#include "base/json.h"
#include "base/path.h"

/* Its config.json, which the caller releases; NULL if there is no preset of that name. */
json_t *model_preset(const char *name);
/* "tiny, llama-40m, …" */
Path model_preset_names(void);
