#include "models/layers/mixers/qk_norm.h"

/* A norm that spans the heads adds up a number for each token's queries and one for its keys, over
 * the tensor ranks: the squares, which it keeps, and after them the backward pass's dots. */
enum { PARTS = 2 };

void qk_norms_need_bytes(const AttentionSpec *spec, DType dtype, int64_t tokens,
                         int64_t bytes[SAVED_COUNT]) {
    int64_t width = (spec->heads + spec->kv_heads) * spec->head_size;
    if (spec->qk_norm != QK_NORM_NONE)
        saved_need(bytes, SAVED_RAW_HEADS, tokens * width * dtype_size(dtype));
    if (spec->qk_norm == QK_NORM_WIDE)
        saved_need(bytes, SAVED_HEAD_SUMS, tokens * 2 * PARTS * (int64_t)sizeof(float));
}

int64_t qk_norms_bytes_sent(const AttentionSpec *spec, int64_t tokens, int tensor_ranks) {
    int64_t part = divide_up(PARTS * tokens, tensor_ranks) * (int64_t)sizeof(float);
    return spec->qk_norm == QK_NORM_WIDE ? 2 * part * (tensor_ranks - 1) : 0;
}

/* Of the queries or the keys. */
static HeadNorm head_norm_of(const QkNorms *norms, const AttentionSpec *spec, const Params *params,
                             const Pass *pass, QkRows rows, const BlockBuffers *saved, bool keys) {
    int tensor = keys ? norms->key : norms->query;
    int64_t column = keys ? attention_key_column(spec) : 0;
    int64_t saved_before = keys ? pass->tokens * spec->heads * spec->head_size : 0;
    Gradient d_weight = rows.backward ? params_vector_gradient(params, tensor) : (Gradient){0};
    return (HeadNorm){.dtype = pass->dtype,
                      .gradient_dtype = d_weight.dtype,
                      .tokens = pass->tokens,
                      .heads = keys ? spec->kv_heads : spec->heads,
                      .stride = rows.stride,
                      .head_size = spec->head_size,
                      .epsilon = norms->epsilon,
                      .x = dtype_at(pass->dtype, rows.data, column),
                      .saved = dtype_at(pass->dtype, saved->buffers[SAVED_RAW_HEADS], saved_before),
                      .weight = params_weight(params, tensor),
                      .d_weight = d_weight.data,
                      .accumulate = d_weight.accumulate,
                      .plus_one = params_plus_one(params, tensor)};
}

/* Ranks that share a GQA head each count its columns, in the sums and in the whole width alike. The
 * mean square is then the true one. Each of them holds a term of the head's gradient, so the dots
 * are the true ones too, and each takes an equal share of what the dots subtract. */
static void run_wide(const HeadNorm *parts, const Pass *pass, bool backward, float *squares) {
    const Backend *backend = pass->device->backend;
    Collective *group = pass_mesh(pass)->groups[GROUP_TENSOR];
    float *dots = squares + PARTS * pass->tokens;
    WideNorm ops[PARTS];
    for (int i = 0; i < PARTS; i++) {
        const HeadNorm *part = &parts[i];
        int64_t width = part->heads * part->head_size;
        ops[i] = (WideNorm){.dtype = part->dtype,
                            .gradient_dtype = part->gradient_dtype,
                            .tokens = part->tokens,
                            .width = width,
                            .stride = part->stride,
                            .whole_width = width * pass_mesh(pass)->size[AXIS_TENSOR],
                            .epsilon = part->epsilon,
                            .x = part->x,
                            .saved = part->saved,
                            .weight = part->weight,
                            .squares = squares + i * pass->tokens,
                            .dots = backward ? dots + i * pass->tokens : NULL,
                            .d_weight = part->d_weight,
                            .accumulate = part->accumulate};
        backend->wide_norm_sums(pass->device, &ops[i]);
    }
    if (group) {
        tensor_parallel_finish(pass->parallel);
        collective_all_reduce(group, DTYPE_F32, PARTS * pass->tokens, backward ? dots : squares);
    }
    for (int i = 0; i < PARTS; i++)
        (backward ? backend->wide_norm_backward : backend->wide_norm_forward)(pass->device,
                                                                              &ops[i]);
}

void qk_norms_run(const QkNorms *norms, const AttentionSpec *spec, const Params *params,
                  const Pass *pass, QkRows rows, const BlockBuffers *saved) {
    const Backend *backend = pass->device->backend;
    if (spec->qk_norm == QK_NORM_NONE)
        return;
    HeadNorm parts[PARTS];
    for (int i = 0; i < PARTS; i++)
        parts[i] = head_norm_of(norms, spec, params, pass, rows, saved, i);
    if (spec->qk_norm == QK_NORM_WIDE)
        run_wide(parts, pass, rows.backward, saved->buffers[SAVED_HEAD_SUMS]);
    else
        for (int i = 0; i < PARTS && parts[i].weight; i++) /* borrowed keys have had their norm */
            (rows.backward ? backend->head_norm_backward : backend->head_norm_forward)(pass->device,
                                                                                       &parts[i]);
}
