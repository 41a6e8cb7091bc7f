/* Gemma 4's text model: full layers with heads of their own and, by size, experts beside the MLP,
 * or an input for each layer and layers that borrow keys and values. */
#include "models/families/gemma.h"

// clang-format off
static const FamilyKey keys[] = {
    GEMMA_KEYS,
    VALUE("attention_k_eq_v", KEY_SWITCH, values_from_keys),
    COUNT("num_kv_shared_layers", kv_borrowers, MODEL_MAX_LAYERS),
    VALUE("use_double_wide_mlp", KEY_SWITCH, wide_borrowers),
    COUNT("hidden_size_per_layer_input", layer_input_size, ATTENTION_MAX_HEAD_SIZE),
    SIZE("vocab_size_per_layer_input", layer_input_vocabulary, MODEL_MAX_VOCABULARY),
    VALUE("enable_moe_block", KEY_SWITCH, experts.beside_mlp),
    DERIVED("num_experts", experts.count, ROUTE_MAX_EXPERTS),
    DERIVED("top_k_experts", experts.chosen, ROUTE_MAX_EXPERTS),
    DERIVED("moe_intermediate_size", experts.width, MODEL_MAX_WIDTH),
    LLAMA_KEYS_AFTER,
};
/* "vision" concerns only the tokens of images. */
static const FixedKey fixed[] = {
    {"use_bidirectional_attention", "\"vision\""}, {"rope_scaling", "null"}, {"is_causal", "true"}, {0},
};

static const FamilyNames names = {
    LLAMA_NAMES,
    .layer_table = "embed_tokens_per_layer", .layer_projection = "per_layer_model_projection",
    .layer_norm = "per_layer_projection_norm",
    .linear_router = true,
    .block = {GEMMA_BLOCK_NAMES,
              [BLOCK_ROUTER] = "router.proj",
              [BLOCK_ROUTER_NORM] = "router.scale",
              [BLOCK_EXPERT_SCALES] = "router.per_expert_scale",
              [BLOCK_EXPERT_GATE_UP] = "experts.gate_up_proj",
              [BLOCK_EXPERT_DOWN] = "experts.down_proj",
              [BLOCK_EXPERTS_NORM] = "pre_feedforward_layernorm_2",
              [BLOCK_EXPERTS_POST_NORM] = "post_feedforward_layernorm_2",
              [BLOCK_MLP_POST_NORM] = "post_feedforward_layernorm_1",
              [BLOCK_INPUT_GATE] = "per_layer_input_gate",
              [BLOCK_INPUT_PROJECTION] = "per_layer_projection",
              [BLOCK_INPUT_POST_NORM] = "post_per_layer_input_norm",
              [BLOCK_SCALAR] = "layer_scalar"},
};

const Family gemma4_text_family = {
    .name = "gemma4_text", .architecture = "Gemma4ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &names,
    .rope = {ROPE_SPELLING_ONLY_BY_TYPE,
             .parameters = "{\"full_attention\": {\"rope_type\": \"proportional\","
                           "\"partial_rotary_factor\": 0.25, \"rope_theta\": 1e6}}"},
    .layers = {LAYERS_PERIODIC, .period = 6, .ends_full = true}, .switched_experts = true,
    .defaults = {GEMMA_DEFAULTS, .vocabulary = 262144, .layers = 30, .max_positions = 131072,
                 .qk_norm = QK_NORM_HEAD, .value_norm = true, .score_factor = 1, .window = 512,
                 .full_head_size = 512, .layer_scalars = true,
                 .layer_input_size = 256, .layer_input_vocabulary = 262144,
                 .experts.route = {.rescale = true, .scale = 1}},
};
// clang-format on
