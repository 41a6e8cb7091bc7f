/* Gemma 4's text model, which by size has experts beside the MLP or an input for each layer. */
#include "models/families/gemma4.h"

// clang-format off
static const FamilyKey keys[] = {
    GEMMA4_KEYS,
    COUNT("hidden_size_per_layer_input", layer_input_size, ATTENTION_MAX_HEAD_SIZE),
    SIZE("vocab_size_per_layer_input", layer_input_vocabulary, MODEL_MAX_VOCABULARY),
    VALUE("enable_moe_block", KEY_SWITCH, experts.beside_mlp),
    DERIVED("num_experts", experts.count, ROUTE_MAX_EXPERTS),
    DERIVED("top_k_experts", experts.chosen, ROUTE_MAX_EXPERTS),
    DERIVED("moe_intermediate_size", experts.width, MODEL_MAX_WIDTH),
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {GEMMA4_FIXED};

const FamilyNames gemma4_names = {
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
    .keys = keys, .fixed = fixed, .names = &gemma4_names, DEFAULT_PADDING(0),
    GEMMA4_LAYERS, .switched_experts = true,
    .defaults = {GEMMA4_DEFAULTS, .max_positions = 131072, .window = 512,
                 .layer_input_size = 256, .layer_input_vocabulary = 262144,
                 .experts.route = {.rescale = true, .scale = 1}},
};
// clang-format on
