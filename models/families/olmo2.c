/* OLMo 2. */
#include "models/families/olmo.h"

// clang-format off
static const FamilyKey keys[] = {OLMO_KEYS};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const FamilyNames olmo_names = {
    LLAMA_NAMES,
    .block = {LLAMA_BRANCH_NAMES,
              [BLOCK_ATTENTION_POST_NORM] = "post_attention_layernorm",
              [BLOCK_FEED_FORWARD_POST_NORM] = "post_feedforward_layernorm"},
};

const Family olmo2_family = {
    .name = "olmo2", .architecture = "Olmo2ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &olmo_names, DEFAULT_PADDING(1),
    .defaults = {OLMO_DEFAULTS},
};
// clang-format on
