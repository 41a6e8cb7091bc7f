/* OLMoE: Llama with experts, which are intermediate_size wide, and OLMo 2's norms of the queries
 * and the keys. */
#include "models/families/experts.h"

// clang-format off
static const FamilyKey keys[] = {
    LLAMA_KEYS_BEFORE,
    ATTENTION_BIAS_KEY,
    VALUE("clip_qkv", KEY_LIMIT, qkv_clip),
    EXPERT_COUNT_KEY("num_experts"), EXPERT_COUNT_ALIAS("num_local_experts"),
    ROUTER_KEYS, RESCALE_KEY,
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const Family olmoe_family = {
    .name = "olmoe", .architecture = "OlmoeForCausalLM",
    .keys = keys, .fixed = fixed, .names = &qwen_moe_names, DEFAULT_PADDING(1),
    .defaults = {.norm_epsilon = 1e-5, .std = 0.02, .max_positions = 4096, .qk_norm = QK_NORM_WIDE,
                 .experts = {EXPERT_DEFAULTS(64, 8), .balance_coefficient = 0.01}},
};
// clang-format on
