/* Shorthand for the families' tables of config.json keys. */
#pragma once

#include "models/config/family.h"

// clang-format off
#define KEY(name, type, writing, field, max) {name, type, writing, offsetof(ModelConfig, field), max}
#define SIZE(name, field, max) KEY(name, KEY_SIZE, WRITE_ALWAYS, field, max)
#define DERIVED(name, field, max) KEY(name, KEY_DERIVED, WRITE_ALWAYS, field, max)
#define COUNT(name, field, max) KEY(name, KEY_COUNT, WRITE_ALWAYS, field, max)
#define ALIAS(name, field, max) KEY(name, KEY_SIZE, WRITE_NEVER, field, max)
#define VALUE(name, type, field) KEY(name, type, WRITE_ALWAYS, field, 0)

#define SHAPE_KEYS \
    SIZE("vocab_size", vocabulary, MODEL_MAX_VOCABULARY), \
    SIZE("hidden_size", hidden, MODEL_MAX_WIDTH), \
    SIZE("intermediate_size", feed_forward, MODEL_MAX_WIDTH), \
    SIZE("num_hidden_layers", layers, MODEL_MAX_LAYERS), \
    SIZE("num_attention_heads", heads, MODEL_MAX_HEADS)
#define ATTENTION_BIAS_KEY \
    VALUE("attention_bias", KEY_SWITCH, qkv_bias), \
    VALUE("attention_bias", KEY_SWITCH, output_bias)

#define DEFAULT_PADDING(token) .padding = {.has_default = true, .id = (token)}

/* The end of every list of fixed keys. */
#define ALWAYS_FIXED {"is_causal", "true"}, {"per_layer_config", "null"}, {0}
// clang-format on
