/* What Qwen3.5's text model shares with the one that has experts. Qwen3.6 has the same types. */
#pragma once

#include "kernels/operations/delta.h"
#include "models/families/llama.h"

// clang-format off
#define QWEN3_5_KEYS \
    SIZE("vocab_size", vocabulary, MODEL_MAX_VOCABULARY), \
    SIZE("hidden_size", hidden, MODEL_MAX_WIDTH), \
    SIZE("num_hidden_layers", layers, MODEL_MAX_LAYERS), \
    SIZE("num_attention_heads", heads, MODEL_MAX_HEADS), \
    SIZE("num_key_value_heads", kv_heads, MODEL_MAX_HEADS), \
    SIZE("head_dim", head_size, MODEL_MAX_WIDTH), \
    SIZE("max_position_embeddings", max_positions, MODEL_MAX_POSITIONS), \
    VALUE("tie_word_embeddings", KEY_SWITCH, tied), \
    VALUE("hidden_act", KEY_ACTIVATION, feed_forward_kind), \
    ATTENTION_BIAS_KEY, \
    SIZE("linear_num_key_heads", delta.key_heads, MODEL_MAX_HEADS), \
    SIZE("linear_num_value_heads", delta.value_heads, MODEL_MAX_HEADS), \
    SIZE("linear_key_head_dim", delta.key_size, DELTA_MAX_HEAD_SIZE), \
    SIZE("linear_value_head_dim", delta.value_size, DELTA_MAX_HEAD_SIZE), \
    SIZE("linear_conv_kernel_dim", delta.taps, CONVOLUTION_MAX_TAPS), \
    LLAMA_KEYS_AFTER

/* transformers computes these values whatever the keys say, but other readers obey them. */
#define QWEN3_5_FIXED {"attn_output_gate", "true"}, {"output_gate_type", "\"swish\""}, ALWAYS_FIXED

#define QWEN3_5_NAMES LLAMA_NAMES, .carried = {"mtp.", "model.visual."}
#define QWEN3_5_BLOCK_NAMES \
    LLAMA_BLOCK_NAMES, \
    [BLOCK_QUERY_GATE] = "self_attn.q_proj", \
    [BLOCK_DELTA_QKV] = "linear_attn.in_proj_qkv", \
    [BLOCK_DELTA_Z] = "linear_attn.in_proj_z", \
    [BLOCK_DELTA_B] = "linear_attn.in_proj_b", \
    [BLOCK_DELTA_A] = "linear_attn.in_proj_a", \
    [BLOCK_DELTA_OUTPUT] = "linear_attn.out_proj", \
    [BLOCK_DELTA_CONV] = "linear_attn.conv1d", \
    [BLOCK_DELTA_DT_BIAS] = "linear_attn.dt_bias", \
    [BLOCK_DELTA_A_LOG] = "linear_attn.A_log", \
    [BLOCK_DELTA_NORM] = "linear_attn.norm"

#define QWEN3_5_LAYERS \
    .rope = {.fraction = 0.25}, \
    .layers = {LAYERS_PERIODIC, .period = 4, .period_key = "full_attention_interval", \
               .other = LAYER_LINEAR}
#define QWEN3_5_DEFAULTS \
    LLAMA_DEFAULTS, .vocabulary = 248320, .heads = 16, .head_size = 256, .max_positions = 32768, \
    .norm = MODEL_NORM_RMS_PLUS_ONE, .qk_norm = QK_NORM_HEAD, .gated_attention = true, \
    .delta = {.key_heads = 16, .value_heads = 32, .key_size = 128, .value_size = 128, .taps = 4}
// clang-format on
