#include "models/units/tensors.h"

#include <math.h>

#include "base/memory.h"
#include "base/normal.h"
#include "base/random.h"
#include "models/config/family.h"

/* Logits in rows of a multiple of this keep products and 16-byte accesses on their fast paths. */
enum { VOCABULARY_GRANULE = 64 };
enum { FIRST_BIAS = BLOCK_ATTENTION_NORM_BIAS };

_Static_assert(BLOCK_DOWN_BIAS - FIRST_BIAS == BLOCK_DOWN, "biases are in their weights' order");

bool block_has(const ModelConfig *config, BlockTensor which) {
    switch (which) {
    case BLOCK_GATE: return model_is_gated(config);
    case BLOCK_QUERY_NORM:
    case BLOCK_KEY_NORM: return config->qk_norm;
    case BLOCK_ATTENTION_NORM_BIAS:
    case BLOCK_FEED_FORWARD_NORM_BIAS: return config->norm == MODEL_NORM_LAYER;
    case BLOCK_QUERY_BIAS:
    case BLOCK_KEY_BIAS:
    case BLOCK_VALUE_BIAS: return config->qkv_bias;
    case BLOCK_OUTPUT_BIAS: return config->output_bias;
    case BLOCK_GATE_BIAS: return config->feed_forward_bias && model_is_gated(config);
    case BLOCK_UP_BIAS:
    case BLOCK_DOWN_BIAS: return config->feed_forward_bias;
    default: return true;
    }
}

static int count_before(const ModelConfig *config, BlockTensor end) {
    int count = 0;
    for (BlockTensor which = 0; which < end; which++)
        count += block_has(config, which);
    return count;
}

static int block_start(const ModelConfig *config, int layer) {
    return 1 + config->learned_positions + layer * count_before(config, BLOCK_TENSOR_COUNT);
}

int positions_tensor(const ModelConfig *config) {
    return config->learned_positions ? EMBEDDING_TENSOR + 1 : NO_TENSOR;
}

int block_tensor(const ModelConfig *config, int layer, BlockTensor which) {
    return block_has(config, which) ? block_start(config, layer) + count_before(config, which)
                                    : NO_TENSOR;
}

int final_norm_tensor(const ModelConfig *config) {
    return block_start(config, (int)config->layers);
}

int final_norm_bias_tensor(const ModelConfig *config) {
    return config->norm == MODEL_NORM_LAYER ? final_norm_tensor(config) + 1 : NO_TENSOR;
}

int head_tensor(const ModelConfig *config) {
    return config->tied ? EMBEDDING_TENSOR
                        : final_norm_tensor(config) + 1 + (config->norm == MODEL_NORM_LAYER);
}

static Tensor block_weight(const ModelConfig *config, BlockTensor which) {
    int64_t hidden = config->hidden, wide = config->feed_forward;
    int64_t queries = config->heads * config->head_size;
    switch (which) {
    case BLOCK_QUERY: return (Tensor){.rows = queries, .columns = hidden, .split = SPLIT_ROWS};
    case BLOCK_KEY:
    case BLOCK_VALUE:
        return (Tensor){.rows = config->kv_heads * config->head_size,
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
                        .follows = which == BLOCK_UP && model_is_gated(config)};
    case BLOCK_DOWN: return (Tensor){.rows = hidden, .columns = wide, .split = SPLIT_COLUMNS};
    case BLOCK_QUERY_NORM:
    case BLOCK_KEY_NORM: return (Tensor){.rows = config->head_size};
    default: return (Tensor){.rows = hidden};
    }
}

static Tensor bias_of(Tensor weight) {
    weight.is_bias = true;
    weight.columns = 0;
    weight.split = weight.split == SPLIT_ROWS ? SPLIT_ROWS : SPLIT_NONE;
    return weight;
}

/* Takes a vector with 0 columns. */
static Tensor *add(TensorTable *table, const ModelConfig *config, int unit, const char *prefix,
                   const char *module, Tensor tensor) {
    static const char *const parts[] = {"[q]", "[k]", "[v]"};
    snprintf(tensor.name, sizeof tensor.name, "%s%s.%s%s", prefix, module,
             tensor.is_bias ? "bias" : "weight",
             tensor.in_hf.parts ? parts[tensor.in_hf.part] : "");
    tensor.unit = unit;
    tensor.is_matrix = tensor.columns > 0;
    tensor.columns = max64(tensor.columns, 1);
    tensor.granule = max64(tensor.granule, 1);
    tensor.std = config->std;
    if (tensor.in_hf.parts == 0)
        tensor.in_hf = (HfLayout){.parts = 1, .run = tensor.rows};
    APPEND(table->tensors, table->count) = tensor;
    return &table->tensors[table->count - 1];
}

static void add_block(TensorTable *table, const ModelConfig *config, int layer) {
    const FamilyNames *names = config->family->names;
    char prefix[TENSOR_NAME_BYTES / 2];
    snprintf(prefix, sizeof prefix, "%s%s.%d.", names->prefix, names->blocks, layer);
    for (int which = 0; which < BLOCK_TENSOR_COUNT; which++) {
        if (!block_has(config, (BlockTensor)which))
            continue;
        int weight = which >= FIRST_BIAS ? which - FIRST_BIAS : which;
        Tensor tensor = block_weight(config, (BlockTensor)weight);
        if (names->qkv != QKV_APART && weight >= BLOCK_QUERY && weight <= BLOCK_VALUE)
            tensor.in_hf =
                (HfLayout){.parts = 3,
                           .part = weight - BLOCK_QUERY,
                           .run = names->qkv == QKV_FUSED ? tensor.rows : config->head_size};
        Tensor *added = add(table, config, layer + 1, prefix, names->block[weight],
                            which == weight ? tensor : bias_of(tensor));
        added->in_hf.transposed = names->transposed && added->is_matrix;
        if (config->family->scales_residual && (which == BLOCK_OUTPUT || which == BLOCK_DOWN))
            added->std /= sqrt(2 * (double)config->layers);
    }
}

void model_tensors(const ModelConfig *config, TensorTable *table) {
    const FamilyNames *names = config->family->names;
    Tensor norm = {.rows = config->hidden};
    Tensor words = {.rows = config->vocabulary,
                    .columns = config->hidden,
                    .split = SPLIT_ROWS,
                    .granule = VOCABULARY_GRANULE};
    int head = (int)config->layers + 1;
    *table = (TensorTable){.units = head + 1,
                           .head = head_tensor(config),
                           .head_module = names->head,
                           .prefix = names->prefix};
    add(table, config, 0, names->prefix, names->embedding, words);
    if (config->learned_positions)
        add(table, config, 0, names->prefix, names->positions,
            (Tensor){.rows = config->max_positions, .columns = config->hidden});
    for (int layer = 0; layer < config->layers; layer++)
        add_block(table, config, layer);
    add(table, config, head, names->prefix, names->final_norm, norm);
    if (config->norm == MODEL_NORM_LAYER)
        add(table, config, head, names->prefix, names->final_norm, bias_of(norm));
    if (!config->tied)
        add(table, config, head, "", names->head, words);
}

void tensor_initialise(const Tensor *tensor, uint64_t seed, const Region *region, float *values) {
    uint64_t key = seed;
    for (const char *at = tensor->name; *at; at++)
        key = random_key(key, (unsigned char)*at);
    for (int64_t done = 0; done < region->count;) {
        Stretch stretch = region_stretch(region, tensor->columns, done);
        if (tensor->is_matrix)
            normal_fill(key, stretch.position, stretch.count, (float)tensor->std, values + done);
        for (int64_t i = 0; !tensor->is_matrix && i < stretch.count; i++)
            values[done + i] = tensor->is_bias ? 0 : 1;
        done += stretch.count;
    }
}

bool model_splits_over(const ModelConfig *config, int ranks) {
    bool every_rank_is_wide =
        (ranks - 1) * divide_up(config->feed_forward, ranks) < config->feed_forward;
    return config->heads % ranks == 0 && every_rank_is_wide &&
           (config->kv_heads % ranks == 0 || ranks % config->kv_heads == 0);
}

int model_kv_replicas(const ModelConfig *config, int ranks) {
    return (int)max64(1, ranks / config->kv_heads);
}
