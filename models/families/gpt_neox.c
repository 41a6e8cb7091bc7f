/* GPT-NeoX and Pythia: a parallel residual, and heads that are rotated in part. */
#include "models/families/keys.h"

// clang-format off
static const FamilyKey keys[] = {
    SHAPE_KEYS,
    SIZE("max_position_embeddings", max_positions, MODEL_MAX_POSITIONS),
    VALUE("tie_word_embeddings", KEY_SWITCH, tied),
    VALUE("hidden_act", KEY_ACTIVATION, feed_forward_kind),
    ATTENTION_BIAS_KEY,
    VALUE("use_parallel_residual", KEY_SWITCH, parallel_residual),
    VALUE("layer_norm_eps", KEY_NUMBER, norm_epsilon),
    VALUE("initializer_range", KEY_NUMBER, std),
    VALUE("attention_dropout", KEY_RATE, attention_dropout),
    VALUE("hidden_dropout", KEY_RATE, embedding_dropout),
    VALUE("hidden_dropout", KEY_RATE, residual_dropout),
    {0},
};

static const FixedKey fixed[] = {{"head_dim", "null"}, ALWAYS_FIXED};

static const FamilyNames names = {
    .prefix = "gpt_neox.", .embedding = "embed_in", .final_norm = "final_layer_norm",
    .head = "embed_out", .blocks = "layers",
    .block = {[BLOCK_ATTENTION_NORM] = "input_layernorm",
              [BLOCK_FEED_FORWARD_NORM] = "post_attention_layernorm",
              [BLOCK_QUERY] = "attention.query_key_value",
              [BLOCK_KEY] = "attention.query_key_value",
              [BLOCK_VALUE] = "attention.query_key_value",
              [BLOCK_OUTPUT] = "attention.dense",
              [BLOCK_UP] = "mlp.dense_h_to_4h",
              [BLOCK_DOWN] = "mlp.dense_4h_to_h"},
    .buffers = {".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"},
    .qkv = QKV_FUSED_BY_HEAD,
};

const Family gpt_neox_family = {
    .name = "gpt_neox", .architecture = "GPTNeoXForCausalLM",
    .keys = keys, .fixed = fixed, .names = &names, .padding.trains = true,
    .rope = {ROPE_SPELLING_NEOX, .fraction = 0.25}, .heads_divide_hidden = true,
    .defaults = {.norm = MODEL_NORM_LAYER, .norm_epsilon = 1e-5, .std = 0.02,
                 .qkv_bias = true, .output_bias = true, .feed_forward_bias = true,
                 .max_positions = 2048, .parallel_residual = true,
                 .feed_forward_kind = FEED_FORWARD_GELU_ERF},
};
// clang-format on
