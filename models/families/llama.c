#include "models/families/llama.h"

// clang-format off
static const FamilyKey keys[] = {
    LLAMA_KEYS_BEFORE,
    ATTENTION_BIAS_KEY,
    VALUE("mlp_bias", KEY_SWITCH, feed_forward_bias),
    LLAMA_KEYS_AFTER,
};
static const FixedKey fixed[] = {ALWAYS_FIXED};

const FamilyNames llama_names = {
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

const Family llama_family = {
    .name = "llama", .architecture = "LlamaForCausalLM",
    .keys = keys, .fixed = fixed, .names = &llama_names,
    .heads_divide_hidden = true,
    .defaults = {LLAMA_DEFAULTS, .max_positions = 2048},
};
// clang-format on
