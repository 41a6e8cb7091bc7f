/* DeepSeek-V3 and R1, Kimi K2 and Moonlight: latent attention, and experts that are chosen by
 * sigmoid scores within groups. */
#include "models/families/experts.h"

// clang-format off
static const FamilyKey keys[] = {
    SHAPE_KEYS,
    DERIVED("num_key_value_heads", kv_heads, MODEL_MAX_HEADS),
    SIZE("max_position_embeddings", max_positions, MODEL_MAX_POSITIONS),
    VALUE("tie_word_embeddings", KEY_SWITCH, tied),
    GATE_KEY("hidden_act"),
    ATTENTION_BIAS_KEY,
    DERIVED("q_lora_rank", latent.query_rank, MODEL_MAX_WIDTH),
    SIZE("kv_lora_rank", latent.kv_rank, MODEL_MAX_WIDTH),
    COUNT("qk_nope_head_dim", latent.plain_size, MODEL_MAX_WIDTH),
    KEY("head_dim", KEY_DERIVED, WRITE_NEVER, head_size, MODEL_MAX_WIDTH),
    SIZE("qk_rope_head_dim", latent.rotary_size, MODEL_MAX_WIDTH),
    SIZE("v_head_dim", latent.value_size, MODEL_MAX_WIDTH),
    VALUE("rope_interleave", KEY_FLAG, latent.interleaved),
    EXPERT_COUNT_KEY("n_routed_experts"), EXPERT_COUNT_ALIAS("num_local_experts"),
    EXPERT_WIDTH_KEY,
    SIZE("n_shared_experts", experts.shared_count, ROUTE_MAX_EXPERTS),
    SIZE("num_experts_per_tok", experts.chosen, ROUTE_MAX_EXPERTS),
    SIZE("n_group", experts.route.groups, ROUTE_MAX_GROUPS),
    SIZE("topk_group", experts.route.kept_groups, ROUTE_MAX_GROUPS),
    VALUE("norm_topk_prob", KEY_FLAG, experts.route.rescale),
    VALUE("routed_scaling_factor", KEY_FACTOR, experts.route.scale),
    COUNT("first_k_dense_replace", first_sparse_layer, MODEL_MAX_LAYERS),
    LLAMA_KEYS_AFTER,
};
/* Only DeepSeek's own code reads the first three, and with other values it is another model. */
static const FixedKey fixed[] = {
    {"scoring_func", "\"sigmoid\""}, {"topk_method", "\"noaux_tc\""}, {"moe_layer_freq", "1"},
    ALWAYS_FIXED,
};

static const FamilyNames names = {
    LLAMA_NAMES,
    .block = {LLAMA_BLOCK_NAMES, EXPERT_NAMES("mlp.gate"), SHARED_EXPERT_NAMES("mlp.shared_experts"),
              [BLOCK_ROUTER_SELECTION_BIAS] = "mlp.gate.e_score_correction_bias",
              [BLOCK_QUERY_DOWN] = "self_attn.q_a_proj",
              [BLOCK_QUERY_LATENT_NORM] = "self_attn.q_a_layernorm",
              [BLOCK_QUERY_UP] = "self_attn.q_b_proj",
              [BLOCK_KV_DOWN] = "self_attn.kv_a_proj_with_mqa",
              [BLOCK_KV_LATENT_NORM] = "self_attn.kv_a_layernorm",
              [BLOCK_KV_UP] = "self_attn.kv_b_proj"},
    .stacks = {STACKS_APART, "gate_proj", "up_proj", "down_proj"},
    .carried = {"model.layers.61."}, /* multi-token prediction */
};

const Family deepseek_v3_family = {
    .name = "deepseek_v3", .architecture = "DeepseekV3ForCausalLM",
    .keys = keys, .fixed = fixed, .names = &names,
    .rope = {.scales_scores = true},
    .defaults = {LLAMA_DEFAULTS, .max_positions = 4096, .first_sparse_layer = 3,
                 .latent = {.query_rank = 1536, .kv_rank = 512, .plain_size = 128,
                            .rotary_size = 64, .value_size = 128, .interleaved = true},
                 .experts = {.count = 256, .chosen = 8, .width = 2048, .shared_count = 1,
                             .selection_bias = true,
                             .route = {.sigmoid = true, .rescale = true, .scale = 2.5, .groups = 8,
                                       .kept_groups = 4}}},
};
// clang-format on
