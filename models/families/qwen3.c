/* Qwen3: Llama with a norm on each query and key head. */
#include "models/families/llama.h"

// clang-format off
static const FamilyKey keys[] = {LLAMA_KEYS_BEFORE, ATTENTION_BIAS_KEY, LLAMA_KEYS_AFTER};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const Family qwen3_family = {
    .name = "qwen3", .architecture = "Qwen3ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &llama_names, .padding.trains = true,
    .layers = {LAYERS_SLIDE_FROM, .switched = true},
    .defaults = {LLAMA_DEFAULTS, .max_positions = 32768, .kv_heads = 32, .head_size = 128,
                 .qk_norm = QK_NORM_HEAD, .window = 4096},
};
// clang-format on
