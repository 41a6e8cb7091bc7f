#include "models/families/llama.h"

// clang-format off
static const FamilyKey keys[] = {
    LLAMA_KEYS_BEFORE,
    ATTENTION_BIAS_KEY,
    MLP_BIAS_KEY,
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const FamilyNames llama_names = {LLAMA_NAMES, .block = {LLAMA_BLOCK_NAMES}};

const Family llama_family = {
    .name = "llama", .architecture = "LlamaForCausalLM",
    .keys = keys, .fixed = fixed, .names = &llama_names, .padding.trains = true,
    .heads_divide_hidden = true,
    .defaults = {LLAMA_DEFAULTS, .max_positions = 2048},
};
// clang-format on
