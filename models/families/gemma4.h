/* What Gemma 4's text models share: full layers with heads of their own, and layers that borrow
 * keys and values. */
#pragma once

#include "models/families/gemma.h"

// clang-format off
#define GEMMA4_KEYS \
    GEMMA_KEYS, \
    VALUE("attention_k_eq_v", KEY_SWITCH, values_from_keys), \
    COUNT("num_kv_shared_layers", kv_borrowers, MODEL_MAX_LAYERS), \
    VALUE("use_double_wide_mlp", KEY_SWITCH, wide_borrowers)

/* "vision" concerns only the tokens of images. */
#define GEMMA4_FIXED \
    {"use_bidirectional_attention", "\"vision\""}, {"rope_scaling", "null"}, {"is_causal", "true"}, {0}

#define GEMMA4_LAYERS \
    .rope = {ROPE_SPELLING_ONLY_BY_TYPE, \
             .parameters = "{\"full_attention\": {\"rope_type\": \"proportional\"," \
                           "\"partial_rotary_factor\": 0.25, \"rope_theta\": 1e6}," \
                           "\"sliding_attention\": {\"rope_theta\": 1e4}}"}, \
    .layers = {LAYERS_PERIODIC, .period = 6, .ends_full = true}
#define GEMMA4_DEFAULTS \
    GEMMA_DEFAULTS, .vocabulary = 262144, .layers = 30, .qk_norm = QK_NORM_HEAD, .value_norm = true, \
    .score_factor = 1, .full_head_size = 512, .layer_scalars = true
// clang-format on

extern const FamilyNames gemma4_names;
