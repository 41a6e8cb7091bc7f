/* What Llama shares with the families that descend from it. */
#pragma once

#include "models/families/keys.h"

// clang-format off
/* Llama and its descendants differ in the keys that go in the middle. */
#define DECODER_KEYS \
    SHAPE_KEYS, \
    DERIVED("num_key_value_heads", kv_heads, MODEL_MAX_HEADS), \
    DERIVED("head_dim", head_size, MODEL_MAX_WIDTH), \
    SIZE("max_position_embeddings", max_positions, MODEL_MAX_POSITIONS), \
    VALUE("tie_word_embeddings", KEY_SWITCH, tied)
#define LLAMA_KEYS_BEFORE DECODER_KEYS, VALUE("hidden_act", KEY_ACTIVATION, feed_forward_kind)
#define GATE_KEY(name) VALUE(name, KEY_GATE, feed_forward_kind)
#define MLP_BIAS_KEY VALUE("mlp_bias", KEY_SWITCH, feed_forward_bias)
#define LLAMA_KEYS_AFTER \
    VALUE("rms_norm_eps", KEY_NUMBER, norm_epsilon), \
    VALUE("initializer_range", KEY_NUMBER, std), \
    KEY("attention_dropout", KEY_RATE, WRITE_UNLESS_ZERO, attention_dropout, 0), \
    {0}
#define LLAMA_DEFAULTS .norm_epsilon = 1e-6, .std = 0.02

#define LLAMA_NAMES \
    .prefix = "model.", .embedding = "embed_tokens", .final_norm = "norm", .head = "lm_head", \
    .blocks = "layers", .buffers = {"rotary_emb.inv_freq"}
#define LLAMA_BLOCK_NAMES \
    [BLOCK_ATTENTION_NORM] = "input_layernorm", \
    [BLOCK_FEED_FORWARD_NORM] = "post_attention_layernorm", \
    LLAMA_BRANCH_NAMES
#define LLAMA_BRANCH_NAMES \
    [BLOCK_QUERY] = "self_attn.q_proj", \
    [BLOCK_KEY] = "self_attn.k_proj", \
    [BLOCK_VALUE] = "self_attn.v_proj", \
    [BLOCK_OUTPUT] = "self_attn.o_proj", \
    [BLOCK_GATE] = "mlp.gate_proj", \
    [BLOCK_UP] = "mlp.up_proj", \
    [BLOCK_DOWN] = "mlp.down_proj", \
    [BLOCK_QUERY_NORM] = "self_attn.q_norm", \
    [BLOCK_KEY_NORM] = "self_attn.k_norm"
// clang-format on

extern const FamilyNames llama_names;
