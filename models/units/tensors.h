/* The decoder's tensor table, with the family's names and initialisation. */
#pragma once

#include "models/config/config.h"
#include "shard/parallel/tensor_table.h"

/* A block's tensors, in the table's order. Those that a model lacks take no place.
 *
 * Q, K and V lie side by side, as do gate and up, and so do their biases. The biases of those five
 * are split like their matrices' rows. Every tensor rank holds the whole of the other vectors, and
 * their gradients are summed over the tensor ranks. */
typedef enum {
    BLOCK_ATTENTION_NORM,
    BLOCK_FEED_FORWARD_NORM,
    BLOCK_QUERY,
    BLOCK_KEY,
    BLOCK_VALUE,
    BLOCK_OUTPUT,
    BLOCK_GATE, /* if model_is_gated() */
    BLOCK_UP,
    BLOCK_DOWN,
    BLOCK_QUERY_NORM, /* [head size], with qk_norm */
    BLOCK_KEY_NORM,
    BLOCK_ATTENTION_NORM_BIAS, /* with MODEL_NORM_LAYER */
    BLOCK_FEED_FORWARD_NORM_BIAS,
    BLOCK_QUERY_BIAS,
    BLOCK_KEY_BIAS,
    BLOCK_VALUE_BIAS,
    BLOCK_OUTPUT_BIAS,
    BLOCK_GATE_BIAS,
    BLOCK_UP_BIAS,
    BLOCK_DOWN_BIAS,
    BLOCK_TENSOR_COUNT,
} BlockTensor;

/* The functions below give an index in the table, or NO_TENSOR where the model has none such. */
enum { NO_TENSOR = -1, EMBEDDING_TENSOR = 0 };

/* [max_positions, hidden], in the embedding's unit, and whole on every tensor rank. */
int positions_tensor(const ModelConfig *config);
bool block_has(const ModelConfig *config, BlockTensor which);
int block_tensor(const ModelConfig *config, int layer, BlockTensor which);
int final_norm_tensor(const ModelConfig *config);
int final_norm_bias_tensor(const ModelConfig *config);
/* A tied head is the embedding: one storage, one gradient and one optimizer state. */
int head_tensor(const ModelConfig *config);

void model_tensors(const ModelConfig *config, TensorTable *table);

/* Fresh values, which depend only on the seed, the tensor's name and the logical position. */
void tensor_initialise(const Tensor *tensor, uint64_t seed, const Region *region, float *values);

/* Whether the model can be split over this many tensor ranks, and how many of them then share a
 * key/value head. */
bool model_splits_over(const ModelConfig *config, int ranks);
int model_kv_replicas(const ModelConfig *config, int ranks);
