/* A block's tensors, under its family's names. */
#include <math.h>

#include "models/config/family.h"
#include "models/layers/lora.h"
#include "models/units/block.h"

enum { FIRST_BIAS = BLOCK_ATTENTION_NORM_BIAS };

_Static_assert(BLOCK_DOWN_BIAS - FIRST_BIAS == BLOCK_DOWN, "biases are in their weights' order");

static bool is_gated(const LayerSpec *spec) {
    return spec->feed_forward.kind == FEED_FORWARD_SWIGLU;
}

static bool has_tensor(const ModelConfig *config, const LayerSpec *spec, BlockTensor which) {
    switch (which) {
    case BLOCK_GATE: return is_gated(spec);
    case BLOCK_QUERY_NORM:
    case BLOCK_KEY_NORM: return spec->attention.qk_norm;
    case BLOCK_ATTENTION_NORM_BIAS:
    case BLOCK_FEED_FORWARD_NORM_BIAS: return config->norm == MODEL_NORM_LAYER;
    case BLOCK_QUERY_BIAS:
    case BLOCK_KEY_BIAS:
    case BLOCK_VALUE_BIAS: return spec->attention.qkv_bias;
    case BLOCK_OUTPUT_BIAS: return spec->attention.output_bias;
    case BLOCK_GATE_BIAS: return spec->feed_forward.bias && is_gated(spec);
    case BLOCK_UP_BIAS:
    case BLOCK_DOWN_BIAS: return spec->feed_forward.bias;
    default: return true;
    }
}

static Tensor weight_shape(int64_t hidden, const LayerSpec *spec, BlockTensor which) {
    const AttentionSpec *attention = &spec->attention;
    int64_t wide = spec->feed_forward.width, queries = attention->heads * attention->head_size;
    switch (which) {
    case BLOCK_QUERY: return (Tensor){.rows = queries, .columns = hidden, .split = SPLIT_ROWS};
    case BLOCK_KEY:
    case BLOCK_VALUE:
        return (Tensor){.rows = attention->kv_heads * attention->head_size,
                        .columns = hidden,
                        .split = SPLIT_ROWS,
                        .by_kv_head = true,
                        .follows = true};
    case BLOCK_OUTPUT: return (Tensor){.rows = hidden, .columns = queries, .split = SPLIT_COLUMNS};
    case BLOCK_GATE:
    case BLOCK_UP:
        return (Tensor){.rows = wide,
                        .columns = hidden,
                        .split = SPLIT_ROWS,
                        .follows = which == BLOCK_UP && is_gated(spec)};
    case BLOCK_DOWN: return (Tensor){.rows = hidden, .columns = wide, .split = SPLIT_COLUMNS};
    case BLOCK_QUERY_NORM:
    case BLOCK_KEY_NORM: return (Tensor){.rows = attention->head_size};
    default: return (Tensor){.rows = hidden};
    }
}

static int declare(const Declaration *at, const char *prefix, const LayerSpec *spec,
                   BlockTensor which) {
    const ModelConfig *config = at->config;
    const FamilyNames *names = config->family->names;
    if (!has_tensor(config, spec, which))
        return NO_TENSOR;
    BlockTensor weight = (int)which >= FIRST_BIAS ? which - FIRST_BIAS : which;
    Tensor tensor = weight_shape(config->hidden, spec, weight);
    if (names->qkv != QKV_APART && weight >= BLOCK_QUERY && weight <= BLOCK_VALUE)
        tensor.in_hf =
            (HfLayout){.parts = 3,
                       .part = (int)weight - BLOCK_QUERY,
                       .run = names->qkv == QKV_FUSED ? tensor.rows : spec->attention.head_size};
    int index = declare_tensor(at, prefix, names->block[weight],
                               which == weight ? tensor : bias_of(tensor));
    Tensor *added = &at->table->tensors[index];
    added->role = (int)which;
    added->in_hf.transposed = names->transposed && added->is_matrix;
    if (config->family->scales_residual && (which == BLOCK_OUTPUT || which == BLOCK_DOWN))
        added->std /= sqrt(2 * (double)config->layers);
    return index;
}

/* The layer of `count` neighbours in BlockTensor, with its adapter. A branch adds the bias of the
 * layer that ends it. */
static Linear declare_linear(const Declaration *at, int layer, const int *tensors,
                             BlockTensor first, int count) {
    bool ends_branch = first == BLOCK_OUTPUT || first == BLOCK_DOWN;
    Linear linear =
        linear_of(at, tensors + first, ends_branch ? NULL : tensors + FIRST_BIAS + first, count);
    bool targets[MAX_LINEAR_PARTS];
    for (int i = 0; i < count; i++)
        targets[i] = at->config->lora.targets[layer] >> (first + i) & 1;
    lora_declare(at, targets, &linear);
    return linear;
}

static SelfAttention declare_attention(const Declaration *at, int layer, AttentionSpec spec,
                                       const int *tensors) {
    int ranks = at->mesh->size[AXIS_TENSOR];
    spec.heads /= ranks;
    spec.kv_heads = max64(spec.kv_heads / ranks, 1);
    SelfAttention attention = {.layer = layer,
                               .spec = spec,
                               .query_norm = tensors[BLOCK_QUERY_NORM],
                               .key_norm = tensors[BLOCK_KEY_NORM],
                               .norm_epsilon = (float)at->config->norm_epsilon};
    attention.qkv = declare_linear(at, layer, tensors, BLOCK_QUERY, 3);
    attention.output = declare_linear(at, layer, tensors, BLOCK_OUTPUT, 1);
    return attention;
}

static FeedForward declare_feed_forward(const Declaration *at, int layer, const LayerSpec *spec,
                                        const int *tensors) {
    FeedForward mlp = {.kind = spec->feed_forward.kind};
    mlp.gate_up = is_gated(spec) ? declare_linear(at, layer, tensors, BLOCK_GATE, 2)
                                 : declare_linear(at, layer, tensors, BLOCK_UP, 1);
    mlp.down = declare_linear(at, layer, tensors, BLOCK_DOWN, 1);
    return mlp;
}

Block block_declare(const Declaration *at, int layer, const LayerSpec *spec) {
    const FamilyNames *names = at->config->family->names;
    char prefix[TENSOR_NAME_BYTES / 2];
    snprintf(prefix, sizeof prefix, "%s%s.%d.", names->prefix, names->blocks, layer);
    int tensors[BLOCK_TENSOR_COUNT];
    for (BlockTensor which = 0; which < BLOCK_TENSOR_COUNT; which++)
        tensors[which] = declare(at, prefix, spec, which);
    float epsilon = (float)at->config->norm_epsilon;
    SelfAttention attention = declare_attention(at, layer, spec->attention, tensors);
    return (Block){.layer = layer,
                   .parallel_residual = spec->parallel_residual,
                   .attention_norm = {tensors[BLOCK_ATTENTION_NORM],
                                      tensors[BLOCK_ATTENTION_NORM_BIAS], epsilon},
                   .feed_forward_norm = {tensors[BLOCK_FEED_FORWARD_NORM],
                                         tensors[BLOCK_FEED_FORWARD_NORM_BIAS], epsilon},
                   .attention = attention,
                   .feed_forward = declare_feed_forward(at, layer, spec, tensors),
                   .output_bias = tensors[BLOCK_OUTPUT_BIAS],
                   .down_bias = tensors[BLOCK_DOWN_BIAS],
                   .residual_dropout = spec->residual_dropout};
}
