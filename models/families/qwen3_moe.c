/* Qwen3 with experts. */
#include "models/families/experts.h"

// clang-format off
/* transformers 4 reads only num_experts, so both names are written. */
static const FamilyKey keys[] = {
    LLAMA_KEYS_BEFORE,
    ATTENTION_BIAS_KEY,
    EXPERT_COUNT_KEY("num_experts"), EXPERT_COUNT_KEY("num_local_experts"),
    EXPERT_WIDTH_KEY, ROUTER_KEYS, RESCALE_KEY, SPARSE_LAYER_KEYS,
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const FamilyNames qwen_moe_names = {
    LLAMA_NAMES,
    .block = {LLAMA_BLOCK_NAMES, EXPERT_NAMES("mlp.gate"),
              SHARED_EXPERT_NAMES("mlp.shared_expert")},
    .stacks = {STACKS_APART, "gate_proj", "up_proj", "down_proj"},
};

const Family qwen3_moe_family = {
    .name = "qwen3_moe", .architecture = "Qwen3MoeForCausalLM",
    .keys = keys, .fixed = fixed, .names = &qwen_moe_names,
    .layers = {LAYERS_ALL_SLIDE, .switched = true},
    .defaults = {LLAMA_DEFAULTS, .max_positions = 32768, .kv_heads = 4, .qk_norm = QK_NORM_HEAD,
                 .experts = {EXPERT_DEFAULTS(128, 8), .width = 768, .balance_coefficient = 0.001},
                 .sparse_step = 1, .window = 4096},
};
// clang-format on
