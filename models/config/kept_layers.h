/* --keep-layers: a shallower model that is made of some of another's layers. */
#pragma once

#include "base/json.h"
#include "base/path.h"
#include "models/config/config.h"

/* Layer i of the shallower model was `layers[i]`. They rise. Zeroed, no layer is left out. */
typedef struct {
    int count;
    int16_t layers[MODEL_MAX_LAYERS];
} KeptLayers;

/* From numbers and ranges between commas, as in 0,2,5-7. */
Status kept_layers_parse(const char *text, KeptLayers *kept);
/* The same again, with every number written out. The caller releases it. */
json_t *kept_layers_to_json(const KeptLayers *kept);

/* Each layer stays what it was: its kind of attention, its rotation, and whether it has experts.
 * Refuses a choice for which that cannot be, or that leaves nothing out. */
Status kept_layers_cut(const KeptLayers *kept, const ModelConfig *whole, ModelConfig *cut);

/* What the whole model calls a tensor of the shallower one. */
Path kept_layers_whole_name(const KeptLayers *kept, const ModelConfig *config, const char *name);
