#include "models/layers/mixers/attention.h"

#include "models/layers/mixers/kv_origin.h"
#include "models/layers/mixers/output_gate.h"
#include "models/layers/split_linear.h"

/* Of the core's inputs. */
enum { PART_Q, PART_K, PART_V, PART_COUNT };

AttentionSpec attention_part(AttentionSpec whole, const Mesh *mesh) {
    whole.heads /= mesh->size[AXIS_TENSOR];
    whole.kv_heads = max64(whole.kv_heads / mesh->size[AXIS_TENSOR], 1);
    return whole;
}

HeadExchange attention_exchange(AttentionSpec whole, const Mesh *mesh) {
    AttentionSpec spec = attention_part(whole, mesh);
    int64_t keys = attention_key_column(&spec), values = keys + spec.kv_heads * spec.head_size;
    int64_t value_size = attention_value_size(&spec);
    HeadColumns inputs = {.stride = values + spec.kv_heads * value_size,
                          .part_count = PART_COUNT,
                          .columns = {0, keys, values},
                          .sizes = {spec.head_size, spec.head_size, value_size},
                          .by_kv_head = {[PART_K] = true, [PART_V] = true}};
    return head_exchange_of(mesh, spec.heads, spec.kv_heads, inputs, value_size);
}

AttentionShape attention_shape(const SelfAttention *attention, const PassSize *size,
                               WhichShare which) {
    const AttentionSpec *spec = &attention->spec;
    HeadExchange exchange = head_exchange_with(&attention->exchange, which);
    HeadShare share = head_exchange_share(&exchange);
    return (AttentionShape){
        .dtype = size->dtype,
        .batch = size->rows,
        .seq_len = size->seq_len,
        .heads = share.heads,
        .kv_heads = share.bundles,
        .head_size = spec->head_size,
        .value_size = attention_value_size(spec),
        .window = spec->window < size->positions ? spec->window : 0,
        .dropout = (float)spec->dropout,
        .longest_document = size->documents ? size->positions : 0,
        .most_documents = size->documents + size->padding,
        .mask = spec->bidirectional ? ATTENTION_BIDIRECTIONAL : ATTENTION_CAUSAL,
        .scale = spec->scale > 0 ? spec->scale : attention_scale(spec->head_size),
        .soft_cap = (float)spec->soft_cap,
        .q_stride = head_exchange_stride(&exchange),
        .kv_stride = head_exchange_stride(&exchange)};
}

void attention_need_bytes(const SelfAttention *attention, const PassSize *size,
                          int64_t bytes[SAVED_COUNT]) {
    const AttentionSpec *spec = &attention->spec;
    int64_t column = size->tokens * dtype_size(size->dtype);
    int64_t most_heads = attention_shape(attention, size, SHARE_LARGEST).heads;
    kv_need_bytes(spec, size->dtype, size->tokens, bytes);
    qk_norms_need_bytes(spec, size->dtype, size->tokens, bytes);
    head_exchange_need_bytes(&attention->exchange, size, bytes);
    if (spec->gated)
        output_gate_need_bytes(&attention->exchange, size, bytes);
    saved_need(bytes, SAVED_UNCLIPPED, spec->clip > 0 ? column * attention->qkv.out : 0);
    saved_need(bytes, SAVED_ATTENDED, column * attention->output.in);
    saved_need(bytes, SAVED_LOG_SUM_EXP,
               size->rows * size->seq_len * most_heads * (int64_t)sizeof(float));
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
               .first = pass->first_token,
               .rotated = spec->rotary_size,
               .x = rows.data,
               .table = table + batch->first_position * spec->rotary_size,
               .inverse = rows.backward,
               .documents = batch->documents,
               .long_table = batch->whole_length ? NULL : scratch->long_rope,
               .long_after = spec->long_after};
    if (batch->whole.places) {
        op.places = batch->whole.places + pass->first_token;
        op.seq_len = batch->whole.seq_len;
        op.documents = batch->whole.documents;
    }
    pass->device->backend->rope(pass->device, &op);
    if (!spec->gated)
        return;
    op.heads = spec->kv_heads;
    op.x = dtype_at(pass->dtype, rows.data, attention_key_column(spec));
    pass->device->backend->rope(pass->device, &op);
}

/* The pass's own tokens' queries, keys and values, or their gradients. */
static QkRows rows_of(const SelfAttention *attention, const Pass *pass, const BlockBuffers *saved,
                      bool backward) {
    const HeadExchange *exchange = &attention->exchange;
    return (QkRows){head_exchange_rows(exchange, pass, saved, backward), exchange->inputs.stride,
                    backward};
}

/* Where those tokens have attention's result. */
static void *result_of(const SelfAttention *attention, const BlockBuffers *saved) {
    return saved->buffers[attention->spec.gated ? SAVED_UNGATED : SAVED_ATTENDED];
}

static MixerGate gate_of(const SelfAttention *attention) {
    return (MixerGate){.column = attention->output.in};
}

static Attention operation_of(const SelfAttention *attention, const Pass *pass,
                              const BlockBuffers *saved) {
    const MicroBatch *batch = &pass->batch;
    const HeadExchange *exchange = &attention->exchange;
    PassSize size = pass_size(pass);
    Attention op = {.shape = attention_shape(attention, &size, SHARE_OWN),
                    .out = head_exchange_result(exchange, saved, result_of(attention, saved)),
                    .log_sum_exp = saved->buffers[SAVED_LOG_SUM_EXP],
                    .place = pass_mask_place(pass, attention->layer, MASK_PROBABILITIES),
                    .documents = batch->documents};
    attention_point_apart(&op, saved->buffers[SAVED_QKV], pass->scratch->d_qkv,
                          head_exchange_column(exchange, PART_K));
    op.shape.dropout = pass_dropout(pass, attention->spec.dropout);
    op.shape.has_documents = batch->documents.starts != NULL;
    op.place.first_head = pass_mesh(pass)->place[AXIS_TENSOR] * attention->spec.heads +
                          head_exchange_share(exchange).first_head;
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
    const HeadExchange *exchange = &attention->exchange;
    Gradient d_sinks = backward
                           ? head_exchange_open_gradient(exchange, params, pass, attention->sinks)
                           : (Gradient){0};
    if (!attention->spec.sinks || shape->heads == 0 || (backward && !d_sinks.data))
        return;
    AttentionSinks op = {.dtype = pass->dtype,
                         .gradient_dtype = d_sinks.dtype,
                         .batch = shape->batch,
                         .seq_len = shape->seq_len,
                         .heads = shape->heads,
                         .value_size = shape->value_size,
                         .sinks = head_exchange_weight(exchange, params, pass, attention->sinks),
                         .out = attended->out,
                         .log_sum_exp = attended->log_sum_exp,
                         .d_out = attended->d_out,
                         .d_sinks = d_sinks.data,
                         .accumulate = d_sinks.accumulate};
    (backward ? backend->sinks_backward : backend->sinks_forward)(pass->device, &op);
}

const void *attention_forward(const SelfAttention *attention, const Params *params,
                              const Pass *pass, void *normed, const BlockBuffers *saved) {
    QkRows rows = rows_of(attention, pass, saved, false);
    gathered_linear_forward(&attention->qkv, params, pass, normed,
                            kv_projected(&attention->spec, rows, saved));
    kv_complete(&attention->spec, attention->norms.epsilon, pass, rows, saved);
    return attention_attend(attention, params, pass, saved);
}

const void *attention_attend(const SelfAttention *attention, const Params *params, const Pass *pass,
                             const BlockBuffers *saved) {
    const HeadExchange *exchange = &attention->exchange;
    QkRows rows = rows_of(attention, pass, saved, false);
    qk_norms_run(&attention->norms, &attention->spec, params, pass, rows, saved);
    clip(attention, pass, rows, saved);
    rotate(attention, pass, rows);
    kv_share(&attention->spec, pass, rows);

    head_exchange_send_inputs(exchange, pass, saved);
    Attention op = operation_of(attention, pass, saved);
    if (op.shape.heads > 0)
        attend(attention, pass, &op);
    run_sinks(attention, params, pass, &op);
    head_exchange_return_result(exchange, pass, saved, result_of(attention, saved));

    if (attention->spec.gated)
        output_gate_forward(gate_of(attention), exchange, pass, saved);
    return saved->buffers[SAVED_ATTENDED];
}

const void *attention_backward(const SelfAttention *attention, const Params *params,
                               const Pass *pass, void *d_attended, const BlockBuffers *saved) {
    const HeadExchange *exchange = &attention->exchange;
    if (attention->spec.gated)
        output_gate_backward(gate_of(attention), exchange, pass, saved, d_attended);

    head_exchange_send_gradient(exchange, pass, saved, d_attended);
    Attention op = operation_of(attention, pass, saved);
    op.d_out = d_attended;
    if (op.shape.heads > 0)
        pass->device->backend->attention_backward(pass->device, &op);
    run_sinks(attention, params, pass, &op);
    head_exchange_return_gradient(exchange, pass, saved);

    QkRows rows = rows_of(attention, pass, saved, true);
    kv_share(&attention->spec, pass, rows);
    rotate(attention, pass, rows);
    clip(attention, pass, rows, saved);
    qk_norms_run(&attention->norms, &attention->spec, params, pass, rows, saved);
    kv_complete(&attention->spec, attention->norms.epsilon, pass, rows, saved);
    return kv_projected(&attention->spec, rows, saved);
}
