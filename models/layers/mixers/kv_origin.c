#include "models/layers/mixers/kv_origin.h"

static int64_t query_columns(const AttentionSpec *spec) {
    return spec->heads * spec->head_size;
}

static int64_t key_columns(const AttentionSpec *spec) {
    return spec->kv_heads * spec->head_size;
}

int64_t kv_missing_columns(const AttentionSpec *spec) {
    int parts = spec->kv.origin == KV_BORROWED ? 2 : spec->kv.origin == KV_VALUES_FROM_KEYS;
    return parts * key_columns(spec);
}

void kv_need_bytes(const AttentionSpec *spec, DType dtype, int64_t tokens,
                   int64_t bytes[SAVED_COUNT]) {
    int64_t column = tokens * dtype_size(dtype), keys = key_columns(spec);
    if (spec->kv.value_norm)
        saved_need(bytes, SAVED_RAW_VALUES, column * keys);
    if (spec->kv.origin != KV_PROJECTED)
        saved_need(bytes, SAVED_PROJECTED,
                   column * (query_columns(spec) + 2 * keys - kv_missing_columns(spec)));
}

int64_t kv_loan_bytes(const AttentionSpec *spec, DType dtype, int64_t tokens) {
    return tokens * 2 * key_columns(spec) * dtype_size(dtype);
}

void *kv_projected(const AttentionSpec *spec, QkRows rows, const BlockBuffers *saved) {
    return spec->kv.origin == KV_PROJECTED ? rows.data : saved->buffers[SAVED_PROJECTED];
}

/* Some columns of every token's row. */
typedef struct {
    void *data;
    int64_t stride;
} Columns;

static Columns columns_from(const Pass *pass, QkRows rows, int64_t first) {
    return (Columns){dtype_at(pass->dtype, rows.data, first), rows.stride};
}

static void move(const Pass *pass, int64_t width, Columns from, Columns to, bool adds) {
    pass_scale(pass, (Scale){.tokens = pass->tokens,
                             .width = width,
                             .in_stride = from.stride,
                             .out_stride = to.stride,
                             .in = from.data,
                             .out = to.data,
                             .accumulate = adds});
}

void kv_complete(const AttentionSpec *spec, float epsilon, const Pass *pass, QkRows rows,
                 const BlockBuffers *saved) {
    const Backend *backend = pass->device->backend;
    int64_t width = rows.stride - kv_missing_columns(spec), queries = query_columns(spec);
    Columns projected = {kv_projected(spec, rows, saved), width}, all = columns_from(pass, rows, 0);
    Columns keys = columns_from(pass, rows, queries),
            values = columns_from(pass, rows, queries + key_columns(spec));
    HeadNorm norm = {.dtype = pass->dtype,
                     .gradient_dtype = DTYPE_F32,
                     .tokens = pass->tokens,
                     .heads = spec->kv_heads,
                     .stride = rows.stride,
                     .head_size = spec->head_size,
                     .epsilon = epsilon,
                     .x = values.data,
                     .saved = saved->buffers[SAVED_RAW_VALUES],
                     .plus_one = true};
    if (rows.backward) {
        if (spec->kv.value_norm)
            backend->head_norm_backward(pass->device, &norm);
        if (spec->kv.origin == KV_VALUES_FROM_KEYS)
            move(pass, key_columns(spec), values, keys, true);
        if (spec->kv.origin != KV_PROJECTED)
            move(pass, width, all, projected, false);
        return;
    }
    if (spec->kv.origin != KV_PROJECTED)
        move(pass, width, projected, all, false);
    if (spec->kv.origin == KV_VALUES_FROM_KEYS)
        move(pass, key_columns(spec), keys, values, false);
    if (spec->kv.value_norm)
        backend->head_norm_forward(pass->device, &norm);
}

void kv_share(const AttentionSpec *spec, const Pass *pass, QkRows rows) {
    const KvSpec *kv = &spec->kv;
    int64_t width = 2 * key_columns(spec);
    Columns own = columns_from(pass, rows, query_columns(spec));
    Columns loan = {(rows.backward ? pass->scratch->d_loans : pass->loans)[kv->loan], width};
    if (kv->lends && rows.backward)
        move(pass, width, loan, own, true);
    else if (kv->lends)
        move(pass, width, own, loan, false);
    else if (kv->origin == KV_BORROWED && rows.backward)
        move(pass, width, own, loan, !kv->borrows_last);
    else if (kv->origin == KV_BORROWED)
        move(pass, width, loan, own, false);
}
