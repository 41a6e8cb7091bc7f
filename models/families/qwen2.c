/* Qwen2 and Qwen2.5: Llama with biases on Q, K and V. */
#include "models/families/llama.h"

// clang-format off
static const FamilyKey keys[] = {LLAMA_KEYS_BEFORE, LLAMA_KEYS_AFTER};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const Family qwen2_family = {
    .name = "qwen2", .architecture = "Qwen2ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &llama_names, .padding.trains = true,
    .layers = {LAYERS_SLIDE_FROM, .switched = true},
    .defaults = {LLAMA_DEFAULTS, .max_positions = 32768, .kv_heads = 32, .qkv_bias = true,
                 .window = 4096},
};
// clang-format on
