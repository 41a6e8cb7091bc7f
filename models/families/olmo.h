/* What OLMo 2 and 3 share: a branch's only norm ends it, and those of Q and K span the heads. */
#pragma once

#include "models/families/llama.h"

// clang-format off
#define OLMO_KEYS DECODER_KEYS, GATE_KEY("hidden_act"), ATTENTION_BIAS_KEY, LLAMA_KEYS_AFTER
#define OLMO_DEFAULTS \
    .norm_epsilon = 1e-5, .std = 0.02, .max_positions = 2048, \
    .no_pre_norms = true, .post_norms = true, .qk_norm = QK_NORM_WIDE
// clang-format on

extern const FamilyNames olmo_names;
