/* gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped
 * activation. Its weights, the softmax of the chosen logits, are the softmax of all, rescaled. */
#include "models/families/experts.h"

// clang-format off
/* transformers does not read hidden_act. */
static const FamilyKey keys[] = {
    SHAPE_KEYS,
    DERIVED("num_key_value_heads", kv_heads, MODEL_MAX_HEADS),
    DERIVED("head_dim", head_size, MODEL_MAX_WIDTH),
    SIZE("max_position_embeddings", max_positions, MODEL_MAX_POSITIONS),
    VALUE("tie_word_embeddings", KEY_SWITCH, tied),
    ATTENTION_BIAS_KEY,
    EXPERT_COUNT_KEY("num_local_experts"), EXPERT_COUNT_ALIAS("num_experts"), ROUTER_KEYS,
    LLAMA_KEYS_AFTER,
};
/* transformers reads swiglu_limit only for weights in MXFP4, and otherwise clamps at 7. */
static const FixedKey fixed[] = {{"swiglu_limit", "7"}, ALWAYS_FIXED};

static const FamilyNames names = {
    LLAMA_NAMES,
    .block = {LLAMA_BLOCK_NAMES, EXPERT_NAMES("mlp.router"), [BLOCK_SINKS] = "self_attn.sinks"},
    .stacks = {.form = STACKS_TRANSPOSED},
};

const Family gpt_oss_family = {
    .name = "gpt_oss", .architecture = "GptOssForCausalLM",
    .keys = keys, .fixed = fixed, .names = &names,
    .rope = {.theta = 150000,
             .parameters = "{\"rope_type\": \"yarn\", \"factor\": 32.0, \"truncate\": false, "
                           "\"original_max_position_embeddings\": 4096}"},
    .layers = {LAYERS_PERIODIC, .period = 2},
    .defaults = {.norm_epsilon = 1e-5, .std = 0.02, .max_positions = 131072, .kv_heads = 8,
                 .head_size = 64, .window = 128, .qkv_bias = true, .output_bias = true,
                 .sinks = true, .feed_forward_kind = FEED_FORWARD_CLAMPED,
                 .experts = {EXPERT_DEFAULTS(128, 4), .bias = true, .route.rescale = true,
                             .balance_coefficient = 0.001}},
};
// clang-format on
