/* A block's tensors, under its family's names. */
#include <math.h>

#include "models/layers/block_scope.h"
#include "models/layers/lora.h"
#include "models/units/block.h"

/* The tensors of the norms, self-attention and a dense MLP, by role, or NO_TENSOR. Other layers
 * declare their own, after these.
 *
 * Q, K and V lie side by side, as do gate and up, and so do their biases. The biases of those five
 * are split like their matrices' rows. So are the weights of norms that span the heads. Every
 * tensor rank holds the whole of the other vectors, and their gradients are summed over the tensor
 * ranks. */
typedef struct {
    int weights[BLOCK_TENSOR_COUNT], biases[BLOCK_TENSOR_COUNT];
} BlockTensors;

static bool is_gated(const LayerSpec *spec) {
    return feed_forward_is_gated(spec->feed_forward.kind);
}

static bool has_mlp(const LayerSpec *spec) {
    return !spec->experts.count || spec->experts.beside_mlp;
}

static bool has_weight(const LayerSpec *spec, BlockTensor role) {
    const KvSpec *kv = &spec->attention.kv;
    if (role == BLOCK_VALUE
            ? kv->origin != KV_PROJECTED
            : (role == BLOCK_KEY || role == BLOCK_KEY_NORM) && kv->origin == KV_BORROWED)
        return false;
    switch (role) {
    case BLOCK_ATTENTION_NORM:
    case BLOCK_FEED_FORWARD_NORM: return !spec->no_pre_norms;
    case BLOCK_ATTENTION_POST_NORM:
    case BLOCK_FEED_FORWARD_POST_NORM: return spec->post_norms;
    case BLOCK_QUERY:
    case BLOCK_KEY:
    case BLOCK_VALUE: return spec->mixer == MIXER_ATTENTION;
    case BLOCK_OUTPUT: return spec->mixer == MIXER_ATTENTION || spec->mixer == MIXER_LATENT;
    case BLOCK_QUERY_GATE: return spec->mixer == MIXER_ATTENTION && spec->attention.gated;
    case BLOCK_QUERY_NORM:
    case BLOCK_KEY_NORM: return spec->mixer == MIXER_ATTENTION && spec->attention.qk_norm;
    case BLOCK_SINKS: return spec->mixer == MIXER_ATTENTION && spec->attention.sinks;
    case BLOCK_GATE: return has_mlp(spec) && is_gated(spec);
    case BLOCK_UP:
    case BLOCK_DOWN: return has_mlp(spec);
    case BLOCK_SCALAR: return spec->scalar;
    default: return false;
    }
}

static bool has_bias(const ModelConfig *config, const LayerSpec *spec, BlockTensor role) {
    switch (role) {
    case BLOCK_ATTENTION_NORM:
    case BLOCK_FEED_FORWARD_NORM: return config->norm == MODEL_NORM_LAYER;
    case BLOCK_QUERY:
    case BLOCK_QUERY_GATE:
    case BLOCK_KEY:
    case BLOCK_VALUE: return spec->attention.qkv_bias;
    case BLOCK_OUTPUT: return spec->attention.output_bias;
    case BLOCK_GATE:
    case BLOCK_UP:
    case BLOCK_DOWN: return spec->feed_forward.bias;
    default: return false;
    }
}

static Tensor weight_shape(const ModelConfig *config, const LayerSpec *spec, BlockTensor which) {
    int64_t hidden = config->hidden;
    const AttentionSpec *attention = &spec->attention;
    int64_t wide = spec->feed_forward.width, queries = attention->heads * attention->head_size;
    int64_t granule = config->compression.two_of_four ? PRUNING_RUN : 1; /* of the MLP's parts */
    switch (which) {
    case BLOCK_QUERY:
    case BLOCK_QUERY_GATE:
        return (Tensor){.rows = queries,
                        .columns = hidden,
                        .split = SPLIT_ROWS,
                        .follows = which == BLOCK_QUERY_GATE};
    case BLOCK_KEY:
    case BLOCK_VALUE:
        return (Tensor){.rows = attention->kv_heads * attention->head_size,
                        .columns = hidden,
                        .split = SPLIT_ROWS,
                        .by_kv_head = true,
                        .follows = true};
    case BLOCK_OUTPUT:
        return (Tensor){.rows = hidden,
                        .columns = attention->heads * attention_value_size(attention),
                        .split = SPLIT_COLUMNS};
    case BLOCK_GATE:
    case BLOCK_UP:
        return (Tensor){.rows = wide,
                        .columns = hidden,
                        .split = SPLIT_ROWS,
                        .granule = granule,
                        .follows = which == BLOCK_UP && is_gated(spec)};
    case BLOCK_DOWN:
        return (Tensor){
            .rows = hidden, .columns = wide, .split = SPLIT_COLUMNS, .granule = granule};
    case BLOCK_QUERY_NORM:
    case BLOCK_KEY_NORM:
        if (attention->qk_norm == QK_NORM_HEAD)
            return norm_weight(config, attention->head_size);
        return (Tensor){.rows = which == BLOCK_KEY_NORM ? attention->kv_heads * attention->head_size
                                                        : queries,
                        .split = SPLIT_ROWS,
                        .by_kv_head = which == BLOCK_KEY_NORM};
    case BLOCK_SINKS:
        return (Tensor){.rows = attention->heads, .split = SPLIT_ROWS, .in_hf.bare = true};
    case BLOCK_SCALAR: return (Tensor){.rows = 1, .is_buffer = true, .in_hf.bare = true};
    default: return norm_weight(config, hidden);
    }
}

/* The mesh's groups of ranks that share a GQA head are for one count of such heads. In a layer with
 * another, either no ranks share one, or all hold the only one. */
static void fit_kv_heads(const Mesh *mesh, int64_t kv_heads, Tensor *tensor) {
    if (!tensor->by_kv_head || max64(mesh->size[AXIS_TENSOR] / kv_heads, 1) == mesh->kv_replicas)
        return;
    tensor->by_kv_head = false;
    tensor->split = kv_heads == 1 ? SPLIT_NONE : tensor->split;
}

static int declare(const BlockScope *scope, const LayerSpec *spec, BlockTensor role, bool bias) {
    const ModelConfig *config = scope->at->config;
    const FamilyNames *names = config->family->names;
    bool ends_layer_below = spec->normed_residual && role == BLOCK_ATTENTION_NORM;
    if (!has_weight(spec, role) || (ends_layer_below && scope->layer == 0) ||
        (bias && !has_bias(config, spec, role)))
        return NO_TENSOR;
    Tensor tensor = weight_shape(config, spec, role);
    fit_kv_heads(scope->at->mesh, spec->attention.kv_heads, &tensor);
    if (names->qkv != QKV_APART && role >= BLOCK_QUERY && role <= BLOCK_VALUE)
        tensor.in_hf =
            (HfLayout){.parts = 3,
                       .part = role == BLOCK_QUERY ? 0
                               : role == BLOCK_KEY ? 1
                                                   : 2,
                       .run = names->qkv == QKV_FUSED ? tensor.rows : spec->attention.head_size};
    if (spec->attention.gated && (role == BLOCK_QUERY || role == BLOCK_QUERY_GATE))
        tensor.in_hf = (HfLayout){.parts = 2,
                                  .part = role == BLOCK_QUERY_GATE,
                                  .run = spec->attention.head_size,
                                  .label = role == BLOCK_QUERY ? "q" : "gate"};
    if (names->fused_gate && (role == BLOCK_GATE || role == BLOCK_UP))
        tensor.in_hf = (HfLayout){.parts = 2, .part = (int)role - BLOCK_GATE};
    BlockScope named = ends_layer_below ? block_scope(scope->at, scope->layer - 1) : *scope;
    int index = scope_declare(&named, role, bias ? bias_of(tensor) : tensor);
    Tensor *added = &scope->at->table->tensors[index];
    added->in_hf.transposed = names->transposed && added->is_matrix;
    if (config->family->scales_residual && !bias && (role == BLOCK_OUTPUT || role == BLOCK_DOWN))
        added->std /= sqrt(2 * (double)config->layers);
    return index;
}

/* Stochastic rounding is keyed by a tensor's index, so a resumed run needs this order to stay. */
static BlockTensors declare_tensors(const BlockScope *scope, const LayerSpec *spec) {
    BlockTensors tensors;
    for (BlockTensor role = 0; role < BLOCK_TENSOR_COUNT; role++)
        tensors.weights[role] = declare(scope, spec, role, false);
    for (BlockTensor role = 0; role < BLOCK_TENSOR_COUNT; role++)
        tensors.biases[role] = declare(scope, spec, role, true);
    return tensors;
}

/* The layer of those tensors that the block has among `count` neighbours in BlockTensor. A branch
 * adds the bias of the layer that ends it. */
static Linear declare_linear(const BlockScope *scope, const BlockTensors *tensors,
                             BlockTensor first, int count) {
    int weights[MAX_LINEAR_PARTS], biases[MAX_LINEAR_PARTS], parts = 0;
    for (BlockTensor role = first; role < first + count; role++)
        if (tensors->weights[role] != NO_TENSOR) {
            weights[parts] = tensors->weights[role];
            biases[parts++] = tensors->biases[role];
        }
    bool ends_branch = first == BLOCK_OUTPUT || first == BLOCK_DOWN;
    return scope_linear(scope, weights, ends_branch ? NULL : biases, parts);
}

static Norm norm_of(const BlockScope *scope, const BlockTensors *tensors, BlockTensor role) {
    return (Norm){.weight = tensors->weights[role],
                  .bias = tensors->biases[role],
                  .epsilon = (float)scope->at->config->norm_epsilon};
}

static SelfAttention declare_attention(const BlockScope *scope, AttentionSpec spec,
                                       const BlockTensors *tensors) {
    SelfAttention attention = {.layer = scope->layer,
                               .spec = attention_part(spec, scope->at->mesh),
                               .exchange = attention_exchange(spec, scope->at->mesh),
                               .norms = {tensors->weights[BLOCK_QUERY_NORM],
                                         tensors->weights[BLOCK_KEY_NORM],
                                         (float)scope->at->config->norm_epsilon},
                               .sinks = tensors->weights[BLOCK_SINKS]};
    attention.qkv = declare_linear(scope, tensors, BLOCK_QUERY, BLOCK_OUTPUT - BLOCK_QUERY);
    attention.output = declare_linear(scope, tensors, BLOCK_OUTPUT, 1);
    return attention;
}

static Mixer declare_mixer(const BlockScope *scope, const LayerSpec *spec,
                           const BlockTensors *tensors) {
    Mixer mixer = {.kind = spec->mixer};
    switch (spec->mixer) {
    case MIXER_ATTENTION:
        mixer.attention = declare_attention(scope, spec->attention, tensors);
        break;
    case MIXER_DELTA: mixer.delta = gated_delta_declare(scope, spec->delta); break;
    case MIXER_LATENT:
        mixer.latent =
            latent_attention_declare(scope, spec, declare_linear(scope, tensors, BLOCK_OUTPUT, 1));
        break;
    }
    return mixer;
}

static FeedForward declare_feed_forward(const BlockScope *scope, const LayerSpec *spec,
                                        const BlockTensors *tensors) {
    FeedForward mlp = {.kind = spec->feed_forward.kind};
    mlp.gate_up = declare_linear(scope, tensors, BLOCK_GATE, 2);
    mlp.down = declare_linear(scope, tensors, BLOCK_DOWN, 1);
    return mlp;
}

Block block_declare(const Declaration *at, int layer, const LayerSpec *spec) {
    BlockScope scope = block_scope(at, layer);
    BlockTensors tensors = declare_tensors(&scope, spec);
    Block block = {.layer = layer,
                   .parallel_residual = spec->parallel_residual,
                   .normed_residual = spec->normed_residual,
                   .attention_norm = norm_of(&scope, &tensors, BLOCK_ATTENTION_NORM),
                   .feed_forward_norm = norm_of(&scope, &tensors, BLOCK_FEED_FORWARD_NORM),
                   .mixer_post_norm = norm_of(&scope, &tensors, BLOCK_ATTENTION_POST_NORM),
                   .feed_forward_post_norm =
                       norm_of(&scope, &tensors, BLOCK_FEED_FORWARD_POST_NORM),
                   .post_norms = spec->post_norms,
                   .branch_factor = (float)spec->branch_factor,
                   .output_bias = tensors.biases[BLOCK_OUTPUT],
                   .down_bias = tensors.biases[BLOCK_DOWN],
                   .residual_dropout = spec->residual_dropout,
                   .scalar = tensors.weights[BLOCK_SCALAR]};
    block.mixer = declare_mixer(&scope, spec, &tensors);
    block.feed_forward_norm.own_only = !has_mlp(spec);
    if (spec->experts.count)
        block.experts = experts_declare(&scope, spec);
    if (has_mlp(spec))
        block.feed_forward = declare_feed_forward(&scope, spec, &tensors);
    if (spec->experts.beside_mlp)
        block.beside = beside_mlp_declare(&scope);
    block.input_branch = input_branch_declare(&scope, spec);
    /* With tensor ranks the gradient is gathered between the norm and the dropout. */
    block.drops_in_norms = spec->residual_dropout > 0 && has_mlp(spec) && !spec->post_norms &&
                           !spec->parallel_residual && at->mesh->size[AXIS_TENSOR] == 1;
    block.low_width = lora_declared_width(at);
    return block;
}
