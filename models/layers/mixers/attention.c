#include "models/layers/mixers/attention.h"

#include "models/layers/mixers/kv_origin.h"

static int64_t row_width(const SelfAttention *attention) {
    return attention->qkv.out + kv_missing_columns(&attention->spec);
}

AttentionShape attention_shape(const SelfAttention *attention, DType dtype, int64_t rows,
                               int64_t seq_len, int64_t positions) {
    const AttentionSpec *spec = &attention->spec;
    return (AttentionShape){.dtype = dtype,
                            .batch = rows,
                            .seq_len = seq_len,
                            .heads = spec->heads,
                            .kv_heads = spec->kv_heads,
                            .head_size = spec->head_size,
                            .value_size = attention_value_size(spec),
                            .window = spec->window < positions ? spec->window : 0,
                            .dropout = (float)spec->dropout,
                            .mask = ATTENTION_CAUSAL,
                            .scale =
                                spec->scale > 0 ? spec->scale : attention_scale(spec->head_size),
                            .soft_cap = (float)spec->soft_cap,
                            .q_stride = row_width(attention),
                            .kv_stride = row_width(attention)};
}

void attention_need_bytes(const SelfAttention *attention, const AttentionShape *shape,
                          int64_t bytes[SAVED_COUNT]) {
    int64_t tokens = shape->batch * shape->seq_len, column = tokens * dtype_size(shape->dtype);
    kv_need_bytes(&attention->spec, shape->dtype, tokens, bytes);
    qk_norms_need_bytes(&attention->spec, shape->dtype, tokens, bytes);
    saved_need(bytes, SAVED_UNCLIPPED, attention->spec.clip > 0 ? column * attention->qkv.out : 0);
    saved_need(bytes, SAVED_QKV, column * row_width(attention));
    saved_need(bytes, SAVED_UNGATED, attention->spec.gated ? column * attention->output.in : 0);
    saved_need(bytes, SAVED_ATTENDED, column * attention->output.in);
    saved_need(bytes, SAVED_LOG_SUM_EXP, tokens * shape->heads * (int64_t)sizeof(float));
}

int64_t attention_cache_bytes(const SelfAttention *attention, DType dtype, int64_t positions) {
    const AttentionSpec *spec = &attention->spec;
    return positions * spec->kv_heads * (spec->head_size + attention_value_size(spec)) *
           dtype_size(dtype);
}

static void clip(const SelfAttention *attention, const Pass *pass, QkRows rows,
                 const BlockBuffers *saved) {
    const Backend *backend = pass->device->backend;
    Clip op = {pass->dtype, pass->tokens * rows.stride, (float)attention->spec.clip, rows.data,
               saved->buffers[SAVED_UNCLIPPED]};
    if (op.limit > 0)
        (rows.backward ? backend->clip_backward : backend->clip_forward)(pass->device, &op);
}

static void rotate(const SelfAttention *attention, const Pass *pass, QkRows rows) {
    const AttentionSpec *spec = &attention->spec;
    const MicroBatch *batch = &pass->batch;
    const Scratch *scratch = pass->scratch;
    if (spec->rotary_size == 0)
        return;
    const float *table = spec->sliding_rope ? scratch->sliding_rope : scratch->rope;
    if (scratch->long_rope && batch->whole_length > spec->long_after)
        table = scratch->long_rope;
    Rope op = {.dtype = pass->dtype,
               .tokens = pass->tokens,
               .seq_len = batch->seq_len,
               .heads = spec->gated || spec->kv.origin == KV_BORROWED
                            ? spec->heads
                            : spec->heads + spec->kv_heads,
               .head_size = spec->head_size,
               .stride = rows.stride,
               .rotated = spec->rotary_size,
               .x = rows.data,
               .table = table + batch->first_position * spec->rotary_size,
               .inverse = rows.backward,
               .documents = batch->documents,
               .long_table = batch->whole_length ? NULL : scratch->long_rope,
               .long_after = spec->long_after};
    pass->device->backend->rope(pass->device, &op);
    if (!spec->gated)
        return;
    op.heads = spec->kv_heads;
    op.x = dtype_at(pass->dtype, rows.data, attention_key_column(spec));
    pass->device->backend->rope(pass->device, &op);
}

static Attention operation_of(const SelfAttention *attention, const Pass *pass,
                              const BlockBuffers *saved) {
    const MicroBatch *batch = &pass->batch;
    Attention op = {.shape = attention_shape(attention, pass->dtype, batch->rows, batch->seq_len,
                                             pass->scratch->positions),
                    .out = saved->buffers[attention->spec.gated ? SAVED_UNGATED : SAVED_ATTENDED],
                    .log_sum_exp = saved->buffers[SAVED_LOG_SUM_EXP],
                    .place = pass_mask_place(pass, attention->layer, MASK_PROBABILITIES),
                    .documents = batch->documents};
    attention_point_apart(&op, saved->buffers[SAVED_QKV], pass->scratch->d_qkv,
                          attention_key_column(&attention->spec));
    op.shape.dropout = pass_dropout(pass, attention->spec.dropout);
    op.shape.has_documents = batch->documents.starts != NULL;
    op.place.first_head = pass_mesh(pass)->place[AXIS_TENSOR] * attention->spec.heads;
    return op;
}

/* The start of a sequence needs nothing from the KV cache, and takes the tiled kernel. */
static void attend(const SelfAttention *attention, const Pass *pass, const Attention *op) {
    Device *device = pass->device;
    const Scratch *scratch = pass->scratch;
    int64_t first = pass->batch.first_position;
    if (first == 0)
        device->backend->attention_forward(device, op);
    if (!scratch->caches)
        return;
    void *cache = scratch->caches[attention->layer];
    device->backend->cached_attention(
        device, &(CachedAttention){op->shape, first, op->q, op->k, op->v, cache,
                                   first ? op->out : NULL, op->log_sum_exp});
}

/* Follows `attended`, and is a backward pass if that has a d_out. */
static void run_sinks(const SelfAttention *attention, const Params *params, const Pass *pass,
                      const Attention *attended) {
    const Backend *backend = pass->device->backend;
    const AttentionShape *shape = &attended->shape;
    bool backward = attended->d_out != NULL;
    Gradient d_sinks = backward ? params_gradient(params, attention->sinks) : (Gradient){0};
    if (!attention->spec.sinks || (backward && !d_sinks.data))
        return;
    AttentionSinks op = {.dtype = pass->dtype,
                         .gradient_dtype = d_sinks.dtype,
                         .batch = shape->batch,
                         .seq_len = shape->seq_len,
                         .heads = shape->heads,
                         .value_size = shape->value_size,
                         .sinks = params_weight(params, attention->sinks),
                         .out = attended->out,
                         .log_sum_exp = attended->log_sum_exp,
                         .d_out = attended->d_out,
                         .d_sinks = d_sinks.data,
                         .accumulate = d_sinks.accumulate};
    (backward ? backend->sinks_backward : backend->sinks_forward)(pass->device, &op);
}

/* It is a backward pass if there is a d_attended, which becomes the gradient before the gate. */
static void run_gate(const SelfAttention *attention, const Pass *pass, const BlockBuffers *saved,
                     void *d_attended) {
    const Backend *backend = pass->device->backend;
    int64_t width = attention->output.in;
    if (!attention->spec.gated)
        return;
    OutputGate op = {.dtype = pass->dtype,
                     .tokens = pass->tokens,
                     .width = width,
                     .gate_stride = attention->qkv.out,
                     .x = saved->buffers[SAVED_UNGATED],
                     .gate = dtype_at(pass->dtype, saved->buffers[SAVED_QKV], width),
                     .out = saved->buffers[SAVED_ATTENDED],
                     .d_x = d_attended,
                     .d_gate =
                         d_attended ? dtype_at(pass->dtype, pass->scratch->d_qkv, width) : NULL};
    (d_attended ? backend->output_gate_backward : backend->output_gate_forward)(pass->device, &op);
}

const void *attention_forward(const SelfAttention *attention, const Params *params,
                              const Pass *pass, const void *normed, const BlockBuffers *saved) {
    QkRows rows = {saved->buffers[SAVED_QKV], row_width(attention), false};
    linear_forward(&attention->qkv, params, pass, pass->tokens, normed,
                   kv_projected(&attention->spec, rows, saved));
    kv_complete(&attention->spec, attention->norms.epsilon, pass, rows, saved);
    return attention_attend(attention, params, pass, saved);
}

const void *attention_attend(const SelfAttention *attention, const Params *params, const Pass *pass,
                             const BlockBuffers *saved) {
    QkRows rows = {saved->buffers[SAVED_QKV], row_width(attention), false};
    qk_norms_run(&attention->norms, &attention->spec, params, pass, rows, saved);
    clip(attention, pass, rows, saved);
    rotate(attention, pass, rows);
    kv_share(&attention->spec, pass, rows);
    Attention op = operation_of(attention, pass, saved);
    attend(attention, pass, &op);
    run_sinks(attention, params, pass, &op);
    run_gate(attention, pass, saved, NULL);
    return saved->buffers[SAVED_ATTENDED];
}

const void *attention_backward(const SelfAttention *attention, const Params *params,
                               const Pass *pass, void *d_attended, const BlockBuffers *saved) {
    Attention op = operation_of(attention, pass, saved);
    run_gate(attention, pass, saved, d_attended);
    op.d_out = d_attended;
    pass->device->backend->attention_backward(pass->device, &op);
    run_sinks(attention, params, pass, &op);
    QkRows rows = {pass->scratch->d_qkv, row_width(attention), true};
    kv_share(&attention->spec, pass, rows);
    rotate(attention, pass, rows);
    clip(attention, pass, rows, saved);
    qk_norms_run(&attention->norms, &attention->spec, params, pass, rows, saved);
    kv_complete(&attention->spec, attention->norms.epsilon, pass, rows, saved);
    return kv_projected(&attention->spec, rows, saved);
}
