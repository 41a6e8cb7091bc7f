/* How the layers differ from one another, as config.json spells it: their types, the sliding
 * window, and which of them rotate. */
#pragma once

#include "models/config/config.h"

/* Which layers do not have full attention. Where the rule is any after the first two, a list in
 * layer_types overrides it. */
typedef enum {
    LAYERS_FULL,            /* none */
    LAYERS_ALL_SLIDE,       /* all, if there is a window */
    LAYERS_SLIDE_FROM,      /* those from max_window_layers on */
    LAYERS_PERIODIC,        /* all but the last of each period */
    LAYERS_PERIODIC_UNTIL,  /* the same, below max_window_layers */
    LAYERS_UNROTATED_SLIDE, /* those that no_rope_layers, or the period, leaves without rotation */
} LayerRule;

typedef struct {
    LayerRule rule;
    int64_t period;
    const char *period_key; /* NULL if the period is fixed */
    bool switched;          /* there is a window only with use_sliding_window */
    bool ends_full;         /* the last layer has full attention, whatever the list says */
    LayerType other;        /* of those layers; left out, they slide */
} FamilyLayers;

/* The configuration's count of layers must be set, and its window is the default. */
Status layer_config_read(const FamilyLayers *layers, const json_t *json, ModelConfig *config);
void layer_config_write(const FamilyLayers *layers, const ModelConfig *config, json_t *json);

/* Adds the names of the keys that those read to an object. */
void layer_config_keys(const FamilyLayers *layers, json_t *keys);
/* Removes the lists of layers that would win over a new value of the key `name`, or cuts them to
 * it. */
void layer_config_uncover(const FamilyLayers *layers, const char *name, const json_t *value,
                          json_t *json);
