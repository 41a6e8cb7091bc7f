/* What BERT and RoBERTa share. */
#pragma once

#include "models/families/keys.h"

extern const FamilyKey bert_keys[];
extern const FixedKey bert_fixed[];

// clang-format off
/* A block's first norm is the one that ends the layer below: see Block. */
#define BERT_NAMES \
    .embedding = "embeddings.word_embeddings", .positions = "embeddings.position_embeddings", \
    .blocks = "encoder.layer", \
    .block = {[BLOCK_ATTENTION_NORM] = "output.LayerNorm", \
              [BLOCK_FEED_FORWARD_NORM] = "attention.output.LayerNorm", \
              [BLOCK_QUERY] = "attention.self.query", \
              [BLOCK_KEY] = "attention.self.key", \
              [BLOCK_VALUE] = "attention.self.value", \
              [BLOCK_OUTPUT] = "attention.output.dense", \
              [BLOCK_UP] = "intermediate.dense", \
              [BLOCK_DOWN] = "output.dense"}, \
    .buffers = {"embeddings.position_ids", "embeddings.token_type_ids"}, \
    .encoder.types = "embeddings.token_type_embeddings", \
    .encoder.embedding_norm = "embeddings.LayerNorm"

#define BERT_DEFAULTS \
    .encoder.present = true, .encoder.token_types = 2, \
    .norm = MODEL_NORM_LAYER, .norm_epsilon = 1e-12, .std = 0.02, \
    .qkv_bias = true, .output_bias = true, .feed_forward_bias = true, \
    .hidden = 768, .feed_forward = 3072, .layers = 12, .heads = 12, \
    .max_positions = 512, .learned_positions = true, .tied = true, \
    .feed_forward_kind = FEED_FORWARD_GELU_ERF, \
    .embedding_dropout = 0.1, .attention_dropout = 0.1, .residual_dropout = 0.1
// clang-format on
