/* Qwen3.5 with experts in every layer, one of which is shared. */
#include "models/families/experts.h"
#include "models/families/qwen3_5.h"

// clang-format off
static const FamilyKey keys[] = {
    EXPERT_COUNT_KEY("num_experts"), EXPERT_WIDTH_KEY, SHARED_WIDTH_KEY, ROUTER_KEYS,
    QWEN3_5_KEYS,
};
static const FixedKey fixed[] = {QWEN3_5_FIXED};

static const FamilyNames names = {
    QWEN3_5_NAMES,
    .block = {QWEN3_5_BLOCK_NAMES, EXPERT_NAMES("mlp.gate"), SHARED_EXPERT_NAMES("mlp.shared_expert")},
    .stacks = {STACKS_FUSED, "gate_proj", "up_proj", "down_proj"},
};

const Family qwen3_5_moe_text_family = {
    .name = "qwen3_5_moe_text", .architecture = "Qwen3_5MoeForCausalLM",
    .keys = keys, .fixed = fixed, .names = &names,
    QWEN3_5_LAYERS,
    .defaults = {QWEN3_5_DEFAULTS, .hidden = 2048, .layers = 40, .kv_heads = 2,
                 .experts = {EXPERT_DEFAULTS(256, 8), .width = 512, .shared_width = 512,
                             .shared_gate = true, .route.rescale = true,
                             .balance_coefficient = 0.001}},
};
// clang-format on
