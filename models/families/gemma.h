/* What the Gemmas share: a norm at both ends of each branch, a gated GELU and a scaled embedding.
 */
#pragma once

#include "models/families/llama.h"

// clang-format off
#define GEMMA_KEYS \
    DECODER_KEYS, \
    GATE_KEY("hidden_activation"), \
    ATTENTION_BIAS_KEY, \
    VALUE("final_logit_softcapping", KEY_LIMIT, logit_cap)
#define SCORE_SIZE_KEY SIZE("query_pre_attn_scalar", score_size, MODEL_MAX_WIDTH)

/* A text_config leaves out even the sizes where they are these. */
#define GEMMA_DEFAULTS \
    LLAMA_DEFAULTS, .hidden = 2304, .feed_forward = 9216, .heads = 8, .kv_heads = 4, \
    .head_size = 256, .tied = true, .feed_forward_kind = FEED_FORWARD_GEGLU_TANH, \
    .gelu_name = "gelu_pytorch_tanh", .post_norms = true, .embedding_by_root = true

#define GEMMA_BLOCK_NAMES \
    LLAMA_BRANCH_NAMES, \
    [BLOCK_ATTENTION_NORM] = "input_layernorm", \
    [BLOCK_ATTENTION_POST_NORM] = "post_attention_layernorm", \
    [BLOCK_FEED_FORWARD_NORM] = "pre_feedforward_layernorm", \
    [BLOCK_FEED_FORWARD_POST_NORM] = "post_feedforward_layernorm"
// clang-format on

extern const FamilyNames gemma_names;
