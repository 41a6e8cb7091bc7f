/* The text of a run's config.yaml, which --config reads back to the same settings. */
#pragma once

#include "base/json.h"

/* A line for each of `settings`, which are scalars or lists of them. A text that is not UTF-8 is
 * written as !!binary. The caller frees the result. */
char *config_yaml_text(json_t *settings);
