/* Qwen1.5 and Qwen2 with experts, one of which is shared. */
#include "models/families/experts.h"

// clang-format off
static const FamilyKey keys[] = {
    LLAMA_KEYS_BEFORE,
    VALUE("qkv_bias", KEY_SWITCH, qkv_bias),
    EXPERT_COUNT_KEY("num_experts"),
    EXPERT_WIDTH_KEY, SHARED_WIDTH_KEY, ROUTER_KEYS, RESCALE_KEY, SPARSE_LAYER_KEYS,
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const Family qwen2_moe_family = {
    .name = "qwen2_moe", .architecture = "Qwen2MoeForCausalLM",
    .keys = keys, .fixed = fixed, .names = &qwen_moe_names,
    .layers = {LAYERS_PERIODIC_UNTIL, .period = 2, .switched = true},
    .defaults = {LLAMA_DEFAULTS, .max_positions = 32768, .kv_heads = 16, .qkv_bias = true,
                 .experts = {EXPERT_DEFAULTS(60, 4), .width = 1408, .shared_width = 5632,
                             .shared_gate = true, .balance_coefficient = 0.001},
                 .sparse_step = 1, .window = 4096},
};
// clang-format on
