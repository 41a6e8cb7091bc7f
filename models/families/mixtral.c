/* Mixtral: Mistral with experts, which are intermediate_size wide. */
#include "models/families/experts.h"

// clang-format off
static const FamilyKey keys[] = {
    LLAMA_KEYS_BEFORE,
    EXPERT_COUNT_KEY("num_local_experts"), EXPERT_COUNT_ALIAS("num_experts"), ROUTER_KEYS,
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {{"router_jitter_noise", "0"}, ALWAYS_FIXED};

static const FamilyNames names = {
    LLAMA_NAMES,
    .block = {LLAMA_BLOCK_NAMES, EXPERT_NAMES("mlp.gate")},
    .stacks = {STACKS_APART, "w1", "w3", "w2"},
    .renamed = {".mlp.", ".block_sparse_moe."},
};

const Family mixtral_family = {
    .name = "mixtral", .architecture = "MixtralForCausalLM",
    .keys = keys, .fixed = fixed, .names = &names,
    .rope = {.theta = 1e6},
    .layers = {.rule = LAYERS_ALL_SLIDE},
    .defaults = {.norm_epsilon = 1e-5, .std = 0.02, .max_positions = 131072, .kv_heads = 8,
                 .experts = {EXPERT_DEFAULTS(8, 2), .route.rescale = true,
                             .balance_coefficient = 0.001}},
};
// clang-format on
