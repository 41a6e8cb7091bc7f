/* A block: x += attention(norm(x)), then x += feed_forward(norm(x)). With a parallel residual both
 * norms take the block's input. */
#include "models/layers/layers.h"

typedef struct {
    int layer;
    UnitData unit;
    void *const *saved; /* by Saved */
    Norm attention_norm, feed_forward_norm;
    Linear qkv, output, gate_up, down;
    Branch attention_branch, feed_forward_branch;
    Attention attention;
} Block;

static Attention attention_at(const Decoder *decoder, int layer, void *const *saved) {
    AttentionShape shape = decoder->attention;
    shape.batch = decoder->batch.rows;
    shape.seq_len = decoder->batch.seq_len;
    shape.window = model_window(decoder->config, layer) ? shape.window : 0;
    shape.dropout = dropout_rate(decoder, shape.dropout);
    shape.has_documents = decoder->batch.document_mask;
    Attention op = {.shape = shape,
                    .out = saved[SAVED_ATTENDED],
                    .log_sum_exp = saved[SAVED_LOG_SUM_EXP],
                    .d_out = decoder->d_attended,
                    .place = mask_place(decoder, layer, MASK_PROBABILITIES),
                    .documents = decoder->batch.documents};
    attention_point_into(&op, saved[SAVED_QKV], decoder->d_qkv);
    return op;
}

static Block block_at(const Decoder *decoder, int layer, UnitData unit,
                      const BlockBuffers *buffers) {
    const ModelConfig *config = decoder->config;
    void *const *saved = buffers->buffers;
    int at[BLOCK_TENSOR_COUNT];
    for (BlockTensor which = 0; which < BLOCK_TENSOR_COUNT; which++)
        at[which] = block_tensor(config, layer, which);
    const AttentionShape *shape = &decoder->attention;
    int64_t tokens = decoder->tokens, hidden = config->hidden,
            attended = shape->heads * shape->head_size;
    /* Where the feed-forward does not divide, the last rank's gate and up end in rows of zeros. */
    const Placement *down = &decoder->layout->placements[at[BLOCK_DOWN]];
    Linear up = {at[BLOCK_UP], at[BLOCK_UP_BIAS], tokens, hidden, down->share, hidden};
    Linear gate_up = {at[BLOCK_GATE], at[BLOCK_GATE_BIAS], tokens, hidden, 2 * down->share, hidden};
    float rate = dropout_rate(decoder, config->residual_dropout);
    return (Block){
        .layer = layer,
        .unit = unit,
        .saved = saved,
        .attention_norm = {at[BLOCK_ATTENTION_NORM], at[BLOCK_ATTENTION_NORM_BIAS],
                           saved[SAVED_INPUT], saved[SAVED_INPUT_SCALE], saved[SAVED_INPUT_NORMED]},
        .feed_forward_norm = {at[BLOCK_FEED_FORWARD_NORM], at[BLOCK_FEED_FORWARD_NORM_BIAS],
                              saved[config->parallel_residual ? SAVED_INPUT : SAVED_MIDDLE],
                              saved[SAVED_MIDDLE_SCALE], saved[SAVED_MIDDLE_NORMED]},
        .qkv = {at[BLOCK_QUERY], at[BLOCK_QUERY_BIAS], tokens, hidden, attention_qkv_width(shape),
                hidden},
        .output = {at[BLOCK_OUTPUT], NO_TENSOR, tokens, attended, hidden, attended},
        .gate_up = model_is_gated(config) ? gate_up : up,
        .down = {at[BLOCK_DOWN], NO_TENSOR, tokens, down->box.columns, hidden, down->share},
        .attention_branch = {.addend = at[BLOCK_OUTPUT_BIAS],
                             .period = 1,
                             .rate = rate,
                             .place = mask_place(decoder, layer, MASK_ATTENTION)},
        .feed_forward_branch = {.addend = at[BLOCK_DOWN_BIAS],
                                .period = 1,
                                .rate = rate,
                                .place = mask_place(decoder, layer, MASK_FEED_FORWARD)},
        .attention = attention_at(decoder, layer, saved),
    };
}

/* `qkv` holds the values in a forward pass and their gradients in a backward pass, as for rotate().
 */
static void normalise_heads(Decoder *decoder, const Block *block, void *qkv, bool backward) {
    const AttentionShape *shape = &block->attention.shape;
    const Backend *backend = decoder->device->backend;
    for (int keys = 0; decoder->config->qk_norm && keys < 2; keys++) {
        int tensor =
            block_tensor(decoder->config, block->layer, keys ? BLOCK_KEY_NORM : BLOCK_QUERY_NORM);
        int64_t column = keys * shape->heads * shape->head_size;
        HeadNorm op = {.dtype = shape->dtype,
                       .gradient_dtype = decoder->settings.gradient_dtype,
                       .tokens = decoder->tokens,
                       .heads = keys ? shape->kv_heads : shape->heads,
                       .stride = attention_qkv_width(shape),
                       .head_size = shape->head_size,
                       .epsilon = (float)decoder->config->norm_epsilon,
                       .x = dtype_at(shape->dtype, qkv, column),
                       .saved = dtype_at(shape->dtype, block->saved[SAVED_RAW_HEADS],
                                         decoder->tokens * column),
                       .weight = weight_of(decoder, &block->unit, tensor),
                       .d_weight = backward ? gradient_of(decoder, &block->unit, tensor) : NULL,
                       .accumulate = block->unit.gradients.accumulate};
        (backward ? backend->head_norm_backward : backend->head_norm_forward)(decoder->device, &op);
    }
}

static void rotate(Decoder *decoder, const Block *block, void *qkv, bool backward) {
    const AttentionShape *shape = &block->attention.shape;
    int64_t rotated = decoder->config->rotary_size;
    if (rotated == 0)
        return;
    const float *table = decoder->rope + decoder->batch.first_position * rotated;
    decoder->device->backend->rope(decoder->device, &(Rope){.dtype = shape->dtype,
                                                            .tokens = decoder->tokens,
                                                            .seq_len = shape->seq_len,
                                                            .heads = shape->heads + shape->kv_heads,
                                                            .head_size = shape->head_size,
                                                            .stride = attention_qkv_width(shape),
                                                            .rotated = rotated,
                                                            .x = qkv,
                                                            .table = table,
                                                            .inverse = backward,
                                                            .documents = decoder->batch.documents});
}

/* The start of a sequence needs nothing from the cache, and takes the tiled kernel. */
static void attend(Decoder *decoder, const Block *block) {
    Device *device = decoder->device;
    const Attention *op = &block->attention;
    int64_t first = decoder->batch.first_position;
    if (first == 0)
        device->backend->attention_forward(device, op);
    if (!decoder->cache)
        return;
    int64_t rows = block->layer * decoder->settings.cache_positions;
    void *cache = dtype_at(op->shape.dtype, decoder->cache,
                           rows * 2 * op->shape.kv_heads * op->shape.head_size);
    device->backend->cached_attention(
        device,
        &(CachedAttention){op->shape, first, op->q, op->k, op->v, cache, first ? op->out : NULL});
}

/* Its gradients overwrite the values that they belong to. */
static void activate(Decoder *decoder, const Block *block, bool backward) {
    const Backend *backend = decoder->device->backend;
    DType dtype = decoder->settings.dtype;
    FeedForwardKind kind = decoder->config->feed_forward_kind;
    int64_t width = block->down.in_stride;
    void *in = block->saved[SAVED_GATE_UP], *out = block->saved[SAVED_GATED];
    if (kind == FEED_FORWARD_SWIGLU) {
        Swiglu op = {dtype, decoder->tokens, width, in, out, out, in};
        (backward ? backend->swiglu_backward : backend->swiglu_forward)(decoder->device, &op);
    } else {
        Gelu op = {dtype, decoder->tokens * width, kind == FEED_FORWARD_GELU_TANH, in, out, out,
                   in};
        (backward ? backend->gelu_backward : backend->gelu_forward)(decoder->device, &op);
    }
}

static void run_output(Decoder *decoder, const Block *block) {
    linear_branch_forward(decoder, &block->unit, block->output, block->saved[SAVED_ATTENDED],
                          block->attention_branch);
}

/* All that the backward pass needs after the first norm. */
static void run_middle(Decoder *decoder, const Block *block) {
    void *const *saved = block->saved;
    linear_forward(decoder, &block->unit, block->qkv, saved[SAVED_INPUT_NORMED], saved[SAVED_QKV]);
    normalise_heads(decoder, block, saved[SAVED_QKV], false);
    rotate(decoder, block, saved[SAVED_QKV], false);
    attend(decoder, block);
    if (decoder->config->parallel_residual) {
        norm_forward(decoder, &block->unit, block->feed_forward_norm);
    } else {
        run_output(decoder, block);
        norm_add_forward(decoder, &block->unit, block->feed_forward_norm);
    }
    linear_forward(decoder, &block->unit, block->gate_up, saved[SAVED_MIDDLE_NORMED],
                   saved[SAVED_GATE_UP]);
    activate(decoder, block, false);
}

void block_forward(Decoder *decoder, int layer, const void *weights) {
    Block block = block_at(decoder, layer, (UnitData){.weights = weights},
                           activations_begin_forward(&decoder->activations, layer));
    norm_add_forward(decoder, &block.unit, block.attention_norm);
    run_middle(decoder, &block);
    activations_end_forward(&decoder->activations, layer);
    if (decoder->config->parallel_residual) {
        run_output(decoder, &block);
        branch_add(decoder);
    }
    linear_branch_forward(decoder, &block.unit, block.down, block.saved[SAVED_GATED],
                          block.feed_forward_branch);
}

static void recompute(Decoder *decoder, const Block *block) {
    if (decoder->settings.recompute == RECOMPUTE_FULL) {
        norm_forward(decoder, &block->unit, block->attention_norm);
        decoder->residual = block->attention_norm.input;
        run_middle(decoder, block);
        return;
    }
    norm_recompute(decoder, &block->unit, block->attention_norm);
    norm_recompute(decoder, &block->unit, block->feed_forward_norm);
    activate(decoder, block, false);
}

static void output_backward(Decoder *decoder, const Block *block) {
    linear_backward(decoder, &block->unit, block->output, block->saved[SAVED_ATTENDED],
                    branch_backward(decoder, &block->unit, &block->attention_branch),
                    decoder->d_attended);
}

static void feed_forward_backward(Decoder *decoder, const Block *block) {
    void *const *saved = block->saved;
    linear_backward(decoder, &block->unit, block->down, saved[SAVED_GATED],
                    branch_backward(decoder, &block->unit, &block->feed_forward_branch),
                    saved[SAVED_GATED]);
    activate(decoder, block, true);
    normed_linear_backward(decoder,
                           &(NormedLinear){.norm_unit = &block->unit,
                                           .linear_unit = &block->unit,
                                           .norm = block->feed_forward_norm,
                                           .linear = block->gate_up,
                                           .d_y = saved[SAVED_GATE_UP],
                                           .gathers = !decoder->config->parallel_residual});
}

void block_backward(Decoder *decoder, int layer, const void *weights, GradientTarget gradients) {
    Block block = block_at(decoder, layer, (UnitData){weights, gradients},
                           activations_begin_backward(&decoder->activations, layer));
    /* The last block's values are still in the buffers that all blocks share. */
    if (decoder->settings.recompute != RECOMPUTE_NONE && layer < decoder->config->layers - 1)
        recompute(decoder, &block);

    if (decoder->config->parallel_residual) {
        output_backward(decoder, &block);
        feed_forward_backward(decoder, &block);
    } else {
        feed_forward_backward(decoder, &block);
        output_backward(decoder, &block);
    }
    decoder->device->backend->attention_backward(decoder->device, &block.attention);
    rotate(decoder, &block, decoder->d_qkv, true);
    normalise_heads(decoder, &block, decoder->d_qkv, true);
    normed_linear_backward(decoder, &(NormedLinear){.norm_unit = &block.unit,
                                                    .linear_unit = &block.unit,
                                                    .norm = block.attention_norm,
                                                    .linear = block.qkv,
                                                    .d_y = decoder->d_qkv,
                                                    .gathers = true});
    activations_end_backward(&decoder->activations, layer);
}
