/* SmolLM3: Llama with some layers that do not rotate. */
#include "models/families/llama.h"

// clang-format off
static const FamilyKey keys[] = {
    DECODER_KEYS, GATE_KEY("hidden_act"), ATTENTION_BIAS_KEY, MLP_BIAS_KEY, LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const Family smollm3_family = {
    .name = "smollm3", .architecture = "SmolLM3ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &llama_names, DEFAULT_PADDING(128004),
    .rope = {.theta = 2e6},
    .layers = {LAYERS_UNROTATED_SLIDE, .period = 4, .period_key = "no_rope_layer_interval",
               .switched = true},
    .defaults = {LLAMA_DEFAULTS, .max_positions = 32768, .kv_heads = 4, .tied = true},
};
// clang-format on
