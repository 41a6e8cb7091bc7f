/* Mistral: Llama with a sliding window in every layer. */
#include "models/families/llama.h"

// clang-format off
static const FamilyKey keys[] = {LLAMA_KEYS_BEFORE, LLAMA_KEYS_AFTER};
/* With layer_types, transformers loads it as another model type. */
static const FixedKey fixed[] = {{"layer_types", "null"}, ALWAYS_FIXED};

const Family mistral_family = {
    .name = "mistral", .architecture = "MistralForCausalLM",
    .keys = keys, .fixed = fixed, .names = &llama_names, .padding.trains = true,
    .layers = {.rule = LAYERS_ALL_SLIDE},
    .defaults = {LLAMA_DEFAULTS, .max_positions = 131072, .kv_heads = 8, .window = 4096},
};
// clang-format on
