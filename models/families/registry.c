#include <string.h>

#include "base/numbers.h"
#include "base/path.h"
#include "models/config/family.h"

// clang-format off
#define KEY(name, type, writing, field, max) {name, type, writing, offsetof(ModelConfig, field), max}
#define SIZE(name, field, max) KEY(name, KEY_SIZE, WRITE_ALWAYS, field, max)
#define DERIVED(name, field, max) KEY(name, KEY_DERIVED, WRITE_ALWAYS, field, max)
#define ALIAS(name, field, max) KEY(name, KEY_SIZE, WRITE_NEVER, field, max)
#define VALUE(name, type, field) KEY(name, type, WRITE_ALWAYS, field, 0)

#define SHAPE_KEYS \
    SIZE("vocab_size", vocabulary, MODEL_MAX_VOCABULARY), \
    SIZE("hidden_size", hidden, MODEL_MAX_WIDTH), \
    SIZE("intermediate_size", feed_forward, MODEL_MAX_WIDTH), \
    SIZE("num_hidden_layers", layers, MODEL_MAX_LAYERS), \
    SIZE("num_attention_heads", heads, MODEL_MAX_HEADS)

/* Llama and its descendants differ in the keys that go in the middle. */
#define LLAMA_KEYS_BEFORE \
    SHAPE_KEYS, \
    DERIVED("num_key_value_heads", kv_heads, MODEL_MAX_HEADS), \
    DERIVED("head_dim", head_size, MODEL_MAX_WIDTH), \
    SIZE("max_position_embeddings", max_positions, MODEL_MAX_POSITIONS), \
    VALUE("tie_word_embeddings", KEY_SWITCH, tied), \
    VALUE("hidden_act", KEY_ACTIVATION, feed_forward_kind)
#define LLAMA_KEYS_AFTER \
    VALUE("rms_norm_eps", KEY_NUMBER, norm_epsilon), \
    VALUE("initializer_range", KEY_NUMBER, std), \
    KEY("attention_dropout", KEY_RATE, WRITE_UNLESS_ZERO, attention_dropout, 0), \
    {0}
#define ATTENTION_BIAS_KEY \
    VALUE("attention_bias", KEY_SWITCH, qkv_bias), \
    VALUE("attention_bias", KEY_SWITCH, output_bias)

static const FamilyKey llama_keys[] = {
    LLAMA_KEYS_BEFORE,
    ATTENTION_BIAS_KEY,
    VALUE("mlp_bias", KEY_SWITCH, feed_forward_bias),
    LLAMA_KEYS_AFTER,
};
static const FamilyKey keys_without_biases[] = {LLAMA_KEYS_BEFORE, LLAMA_KEYS_AFTER};
static const FamilyKey qwen3_keys[] = {LLAMA_KEYS_BEFORE, ATTENTION_BIAS_KEY, LLAMA_KEYS_AFTER};

static const FamilyKey gpt2_keys[] = {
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

static const FamilyKey neox_keys[] = {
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

#define ALWAYS_FIXED {"is_causal", "true"}, {"per_layer_config", "null"}, {0}
static const FixedKey common_fixed[] = {ALWAYS_FIXED};
/* With layer_types, transformers loads it as another model type. */
static const FixedKey mistral_fixed[] = {{"layer_types", "null"}, ALWAYS_FIXED};
static const FixedKey neox_fixed[] = {{"head_dim", "null"}, ALWAYS_FIXED};
static const FixedKey gpt2_fixed[] = {
    {"scale_attn_weights", "true"},
    {"scale_attn_by_inverse_layer_idx", "false"},
    {"add_cross_attention", "false"},
    {"pruned_heads", "{}"},
    ALWAYS_FIXED,
};

static const FamilyNames llama_names = {
    .prefix = "model.", .embedding = "embed_tokens", .final_norm = "norm", .head = "lm_head",
    .blocks = "layers",
    .block = {[BLOCK_ATTENTION_NORM] = "input_layernorm",
              [BLOCK_FEED_FORWARD_NORM] = "post_attention_layernorm",
              [BLOCK_QUERY] = "self_attn.q_proj",
              [BLOCK_KEY] = "self_attn.k_proj",
              [BLOCK_VALUE] = "self_attn.v_proj",
              [BLOCK_OUTPUT] = "self_attn.o_proj",
              [BLOCK_GATE] = "mlp.gate_proj",
              [BLOCK_UP] = "mlp.up_proj",
              [BLOCK_DOWN] = "mlp.down_proj",
              [BLOCK_QUERY_NORM] = "self_attn.q_norm",
              [BLOCK_KEY_NORM] = "self_attn.k_norm"},
    .buffers = {"rotary_emb.inv_freq"},
};

static const FamilyNames gpt2_names = {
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

static const FamilyNames neox_names = {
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

#define LLAMA_DEFAULTS .norm_epsilon = 1e-6, .std = 0.02
#define GPT_DEFAULTS \
    .norm = MODEL_NORM_LAYER, .norm_epsilon = 1e-5, .std = 0.02, \
    .qkv_bias = true, .output_bias = true, .feed_forward_bias = true

static const Family families[] = {
    {"llama", "LlamaForCausalLM", llama_keys, common_fixed, &llama_names,
     .heads_divide_hidden = true,
     .defaults = {LLAMA_DEFAULTS, .max_positions = 2048}},
    {"mistral", "MistralForCausalLM", keys_without_biases, mistral_fixed, &llama_names,
     .window = WINDOW_ALL_LAYERS,
     .defaults = {LLAMA_DEFAULTS, .max_positions = 131072, .kv_heads = 8}},
    {"qwen2", "Qwen2ForCausalLM", keys_without_biases, common_fixed, &llama_names,
     .window = WINDOW_BY_LAYER,
     .defaults = {LLAMA_DEFAULTS, .max_positions = 32768, .kv_heads = 32, .qkv_bias = true}},
    {"qwen3", "Qwen3ForCausalLM", qwen3_keys, common_fixed, &llama_names,
     .window = WINDOW_BY_LAYER,
     .defaults = {LLAMA_DEFAULTS, .max_positions = 32768, .kv_heads = 32, .head_size = 128,
                  .qk_norm = true}},
    {"gpt2", "GPT2LMHeadModel", gpt2_keys, gpt2_fixed, &gpt2_names,
     .rope = ROPE_SPELLING_NONE, .heads_divide_hidden = true, .scales_residual = true,
     .defaults = {GPT_DEFAULTS, .vocabulary = 50257, .hidden = 768, .layers = 12, .heads = 12,
                  .max_positions = 1024, .learned_positions = true, .tied = true,
                  .feed_forward_kind = FEED_FORWARD_GELU_TANH,
                  .embedding_dropout = 0.1, .attention_dropout = 0.1, .residual_dropout = 0.1}},
    {"gpt_neox", "GPTNeoXForCausalLM", neox_keys, neox_fixed, &neox_names,
     .rope = ROPE_SPELLING_NEOX, .heads_divide_hidden = true,
     .defaults = {GPT_DEFAULTS, .max_positions = 2048, .parallel_residual = true,
                  .feed_forward_kind = FEED_FORWARD_GELU_ERF}},
};
// clang-format on

Status family_of(const json_t *json, const Family **family) {
    const char *name = NULL;
    TRY(json_optional_string(json, "model_type", &name));
    Path known = {""};
    for (int i = 0; i < COUNT_OF(families); i++) {
        if (name && strcmp(name, families[i].name) == 0) {
            *family = &families[i];
            return OK;
        }
        known = path_format("%s%s%s", known.text, i ? ", " : "", families[i].name);
    }
    if (!name)
        return fail(ERROR_INPUT, "model_type is missing; it must be one of %s", known.text);
    return fail(ERROR_INPUT, "model_type %.60s is not supported; use a model of type %s", name,
                known.text);
}
