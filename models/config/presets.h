/* Published model shapes, by short names. */
#pragma once

#include "base/json.h"
#include "base/path.h"

/* Its config.json, which the caller releases; NULL if there is no preset of that name. */
json_t *model_preset(const char *name);
/* "tiny, tiny-moe, …" */
Path model_preset_names(void);
/* The same for those that begin as `start` does but for case and punctuation, which may be none. */
Path model_presets_like(const char *start);
