/* The heads of full layers, where they differ from the others' in size or in the count of GQA
 * heads. config.json has two keys for those, or else each layer's exceptions in per_layer_config.
 */
#pragma once

#include "models/config/config.h"

/* These do nothing for a family whose default full_head_size is 0. */

/* The configuration's sizes and its layers' types must be set. */
Status full_heads_read(const json_t *json, ModelConfig *config);
void full_heads_write(const ModelConfig *config, json_t *json);
/* Adds the names of the two keys to an object. */
void full_heads_keys(const Family *family, json_t *keys);
/* Respells per_layer_config as those, if it would win over a new value of the key `name`. */
void full_heads_uncover(const Family *family, const char *name, json_t *json);
