/* --model-set: changes to a config.json before it is read. */
#pragma once

#include "base/path.h"
#include "models/config/config.h"

/* Each change is KEY=VALUE, or rope_scaling.KEY=VALUE. A value is JSON, or else text. A key that
 * would have no effect on this family is refused. `json` is edited; `changes` may be NULL. */
Status model_config_with_changes(json_t *json, const Names *changes, ModelConfig *config);
