/* GPT-2: learned positions, LayerNorm, GELU, and matrices that are stored transposed. */
#include "models/families/keys.h"

// clang-format off
static const FamilyKey keys[] = {
    SIZE("vocab_size", vocabulary, MODEL_MAX_VOCABULARY),
    SIZE("n_embd", hidden, MODEL_MAX_WIDTH),
    DERIVED("n_inner", feed_forward, 4 * MODEL_MAX_WIDTH),
    SIZE("n_layer", layers, MODEL_MAX_LAYERS),
    SIZE("n_head", heads, MODEL_MAX_HEADS),
    SIZE("n_positions", max_positions, MODEL_MAX_VOCABULARY),
    ALIAS("hidden_size", hidden, MODEL_MAX_WIDTH),
    ALIAS("num_hidden_layers", layers, MODEL_MAX_LAYERS),
    ALIAS("num_attention_heads", heads, MODEL_MAX_HEADS),
    ALIAS("max_position_embeddings", max_positions, MODEL_MAX_VOCABULARY),
    VALUE("tie_word_embeddings", KEY_SWITCH, tied),
    VALUE("activation_function", KEY_ACTIVATION, feed_forward_kind),
    VALUE("layer_norm_epsilon", KEY_NUMBER, norm_epsilon),
    VALUE("initializer_range", KEY_NUMBER, std),
    VALUE("embd_pdrop", KEY_RATE, embedding_dropout),
    VALUE("attn_pdrop", KEY_RATE, attention_dropout),
    VALUE("resid_pdrop", KEY_RATE, residual_dropout),
    {0},
};

static const FixedKey fixed[] = {
    {"scale_attn_weights", "true"},
    {"scale_attn_by_inverse_layer_idx", "false"},
    {"add_cross_attention", "false"},
    {"pruned_heads", "{}"},
    ALWAYS_FIXED,
};

static const FamilyNames names = {
    .prefix = "transformer.", .embedding = "wte", .positions = "wpe", .final_norm = "ln_f",
    .head = "lm_head", .blocks = "h",
    .block = {[BLOCK_ATTENTION_NORM] = "ln_1",
              [BLOCK_FEED_FORWARD_NORM] = "ln_2",
              [BLOCK_QUERY] = "attn.c_attn",
              [BLOCK_KEY] = "attn.c_attn",
              [BLOCK_VALUE] = "attn.c_attn",
              [BLOCK_OUTPUT] = "attn.c_proj",
              [BLOCK_UP] = "mlp.c_fc",
              [BLOCK_DOWN] = "mlp.c_proj"},
    .buffers = {".attn.bias", ".attn.masked_bias"},
    .qkv = QKV_FUSED, .transposed = true,
};

const Family gpt2_family = {
    .name = "gpt2", .architecture = "GPT2LMHeadModel",
    .keys = keys, .fixed = fixed, .names = &names, .padding.trains = true,
    .rope = {.spelling = ROPE_SPELLING_NONE}, .heads_divide_hidden = true, .scales_residual = true,
    .defaults = {.norm = MODEL_NORM_LAYER, .norm_epsilon = 1e-5, .std = 0.02,
                 .qkv_bias = true, .output_bias = true, .feed_forward_bias = true,
                 .vocabulary = 50257, .hidden = 768, .layers = 12, .heads = 12,
                 .max_positions = 1024, .learned_positions = true, .tied = true,
                 .feed_forward_kind = FEED_FORWARD_GELU_TANH,
                 .embedding_dropout = 0.1, .attention_dropout = 0.1, .residual_dropout = 0.1},
};
// clang-format on
