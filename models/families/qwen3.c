/* Qwen3: Llama with a norm on each query and key head. */
#include "models/families/llama.h"

// clang-format off
static const FamilyKey keys[] = {LLAMA_KEYS_BEFORE, ATTENTION_BIAS_KEY, LLAMA_KEYS_AFTER};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const Family qwen3_family = {
    .name = "qwen3", .architecture = "Qwen3ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &llama_names,
    .window = WINDOW_BY_LAYER,
    .defaults = {LLAMA_DEFAULTS, .max_positions = 32768, .kv_heads = 32, .head_size = 128,
                 .qk_norm = true},
};
// clang-format on
