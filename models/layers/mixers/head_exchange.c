#include "models/layers/mixers/head_exchange.h"

HeadExchange head_exchange_of(const Mesh *mesh, int64_t heads, int64_t kv_heads, HeadColumns inputs,
                              int64_t value_size) {
    int ranks = mesh->size[AXIS_CONTEXT];
    inputs.split = context_split_heads(heads, kv_heads, ranks);
    return (HeadExchange){.ranks = ranks,
                          .rank = mesh->place[AXIS_CONTEXT],
                          .inputs = inputs,
                          .result = {.split = inputs.split,
                                     .stride = heads * value_size,
                                     .part_count = 1,
                                     .sizes = {value_size}}};
}

HeadExchange head_exchange_with(const HeadExchange *exchange, WhichShare which) {
    const HeadSplit *split = &exchange->inputs.split;
    HeadExchange other = *exchange;
    int64_t last_bundle = split->kv_heads * head_split_copies(split) - 1;
    if (which != SHARE_OWN)
        other.rank = which == SHARE_LARGEST ? 0 : (int)(last_bundle / split->rank_bundles);
    return other;
}

HeadShare head_exchange_share(const HeadExchange *exchange) {
    return context_share(&exchange->inputs.split, exchange->rank);
}

int64_t head_exchange_bytes_sent(const HeadExchange *exchange, DType dtype, int64_t tokens,
                                 bool backward) {
    ContextExchange there = {.direction = TO_HEADS, .dtype = dtype, .tokens = tokens}, back = there;
    there.row = backward ? &exchange->result : &exchange->inputs;
    back.row = backward ? &exchange->inputs : &exchange->result;
    back.direction = TO_TOKENS;
    return context_bytes_sent(&there, exchange->ranks, exchange->rank) +
           context_bytes_sent(&back, exchange->ranks, exchange->rank);
}

void head_exchange_need_bytes(const HeadExchange *exchange, const PassSize *size,
                              int64_t bytes[SAVED_COUNT]) {
    const HeadColumns *inputs = &exchange->inputs;
    int64_t column = size->tokens * dtype_size(size->dtype);
    if (exchange->ranks == 1) {
        saved_need(bytes, SAVED_QKV, column * inputs->stride);
        return;
    }
    int64_t whole_column = size->rows * size->seq_len * dtype_size(size->dtype);
    HeadShare largest = context_share(&inputs->split, 0);
    HeadShare all = head_split_share(&inputs->split, 0, exchange->ranks);
    saved_need(bytes, SAVED_QKV, whole_column * packed_width(inputs, largest));
    saved_need(bytes, SAVED_CORE_RESULT, whole_column * packed_width(&exchange->result, largest));
    saved_need(bytes, SAVED_TOKEN_QKV, column * inputs->stride);
    saved_need(bytes, SAVED_PACKED,
               column * max64(packed_width(inputs, all), exchange->result.stride));
}

int64_t head_exchange_stride(const HeadExchange *exchange) {
    return exchange->ranks == 1 ? exchange->inputs.stride
                                : packed_width(&exchange->inputs, head_exchange_share(exchange));
}

int64_t head_exchange_column(const HeadExchange *exchange, int part) {
    return exchange->ranks == 1
               ? exchange->inputs.columns[part]
               : packed_columns(&exchange->inputs, head_exchange_share(exchange), part);
}

void *head_exchange_rows(const HeadExchange *exchange, const Pass *pass, const BlockBuffers *saved,
                         bool backward) {
    if (exchange->ranks > 1)
        return saved->buffers[SAVED_TOKEN_QKV];
    return backward ? pass->scratch->d_qkv : saved->buffers[SAVED_QKV];
}

void *head_exchange_result(const HeadExchange *exchange, const BlockBuffers *saved,
                           void *by_token) {
    return exchange->ranks > 1 ? saved->buffers[SAVED_CORE_RESULT] : by_token;
}

static void trade(const Pass *pass, const BlockBuffers *saved, ContextDirection direction,
                  const HeadColumns *row, void *by_token, void *by_head) {
    const Mesh *mesh = pass_mesh(pass);
    if (mesh->size[AXIS_CONTEXT] > 1)
        context_exchange(mesh,
                         &(ContextExchange){direction, pass->dtype, pass_all_tokens(pass), row,
                                            by_token, by_head, saved->buffers[SAVED_PACKED]});
}

void head_exchange_send_inputs(const HeadExchange *exchange, const Pass *pass,
                               const BlockBuffers *saved) {
    trade(pass, saved, TO_HEADS, &exchange->inputs, saved->buffers[SAVED_TOKEN_QKV],
          saved->buffers[SAVED_QKV]);
}

void head_exchange_return_result(const HeadExchange *exchange, const Pass *pass,
                                 const BlockBuffers *saved, void *by_token) {
    trade(pass, saved, TO_TOKENS, &exchange->result, by_token, saved->buffers[SAVED_CORE_RESULT]);
}

void head_exchange_send_gradient(const HeadExchange *exchange, const Pass *pass,
                                 const BlockBuffers *saved, void *d_attended) {
    trade(pass, saved, TO_HEADS, &exchange->result, d_attended, d_attended);
}

void head_exchange_return_gradient(const HeadExchange *exchange, const Pass *pass,
                                   const BlockBuffers *saved) {
    trade(pass, saved, TO_TOKENS, &exchange->inputs, saved->buffers[SAVED_TOKEN_QKV],
          pass->scratch->d_qkv);
}

const void *head_exchange_weight(const HeadExchange *exchange, const Params *params,
                                 const Pass *pass, int tensor) {
    return dtype_at(pass->dtype, params_weight(params, tensor),
                    head_exchange_share(exchange).first_head);
}

Gradient head_exchange_open_gradient(const HeadExchange *exchange, const Params *params,
                                     const Pass *pass, int tensor) {
    Gradient gradient = params_gradient(params, tensor);
    if (!gradient.data || exchange->ranks == 1)
        return gradient;
    if (!gradient.accumulate)
        pass->device->backend->zero(pass->device, STREAM_COMPUTE, gradient.data,
                                    exchange->inputs.split.heads * dtype_size(gradient.dtype));
    gradient.data =
        dtype_at(gradient.dtype, gradient.data, head_exchange_share(exchange).first_head);
    return gradient;
}
