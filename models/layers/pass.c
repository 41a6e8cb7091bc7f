#include "models/layers/pass.h"

#include <assert.h>

ContextRun pass_own_run(const Mesh *mesh, int64_t tokens) {
    ContextRun run = context_run(mesh, tokens);
    int64_t share = divide_up(run.count, mesh->size[AXIS_TENSOR]);
    int64_t first = mesh->place[AXIS_TENSOR] * share;
    return (ContextRun){run.first + first, min64(share, run.count - first)};
}

void pass_begin(Pass *pass, const MicroBatch *batch) {
    const Mesh *mesh = pass_mesh(pass);
    pass->batch = *batch;
    ContextRun run = context_run(mesh, pass_all_tokens(pass));
    pass->first_token = run.first;
    pass->tokens = run.count;
    pass->share = divide_up(pass->tokens, mesh->size[AXIS_TENSOR]);
    ContextRun own = pass_own_run(mesh, pass_all_tokens(pass));
    pass->own_first = own.first - run.first;
    pass->own_count = own.count;
    assert(pass->own_count > 0);
    assert(batch->examples.documents ||
           batch->first_position + batch->seq_len <= pass->scratch->positions);
    assert(batch->first_position == 0 || pass->scratch->caches);
}

Pass pass_own_tokens(const Pass *pass) {
    Pass own = *pass;
    own.first_token = pass_first_own_token(pass);
    own.tokens = pass->own_count;
    return own;
}

void *pass_rows(const Pass *pass, const void *buffer, int64_t token) {
    return dtype_at(pass->dtype, buffer, token * pass->hidden);
}

void *pass_own_rows(const Pass *pass, const void *buffer) {
    return pass_rows(pass, buffer, pass->own_first);
}

void pass_copy_own_rows(const Pass *pass, void *to, const void *from) {
    int64_t bytes = pass->own_count * pass->hidden * dtype_size(pass->dtype);
    if (to != from)
        pass->device->backend->copy(pass->device, STREAM_COMPUTE,
                                    &(Copy){COPY_ON_DEVICE, to, from, bytes});
}

float pass_rounded(const Pass *pass, double factor) {
    return dtype_round(pass->dtype, (float)factor);
}

void pass_scale(const Pass *pass, Scale op) {
    op.dtype = pass->dtype;
    op.factor = op.factor == 0 ? 1 : op.factor;
    op.in_stride = op.in_stride ? op.in_stride : op.width;
    op.out_stride = op.out_stride ? op.out_stride : op.width;
    pass->device->backend->scale(pass->device, &op);
}

/* Rows past the last token fill the last rank's share. They travel, and nothing reads them. */
Exchange pass_exchange_of(const Pass *pass, ExchangeKind kind, void *buffer, bool beside) {
    return (Exchange){kind, pass->dtype, pass->share * pass->hidden, buffer, beside};
}

void pass_exchange(const Pass *pass, ExchangeKind kind, void *buffer, bool beside) {
    Exchange exchange = pass_exchange_of(pass, kind, buffer, beside);
    tensor_parallel_exchange(pass->parallel, &exchange);
}

static MaskPlace mask_place(const Pass *pass, uint64_t purpose) {
    const MicroBatch *batch = &pass->batch;
    return (MaskPlace){.key = random_key(batch->mask_key, purpose),
                       .first_sequence = batch->first_sequence,
                       .sequence_step = batch->sequence_step,
                       .sequences = batch->examples.sequences,
                       .starts = batch->documents.starts};
}

MaskPlace pass_mask_place(const Pass *pass, int layer, MaskSite site) {
    return mask_place(pass, (uint64_t)layer * MASK_SITES + site);
}

MaskPlace pass_adapter_mask_place(const Pass *pass, int tensor) {
    return mask_place(pass, ~(uint64_t)tensor);
}

float pass_dropout(const Pass *pass, double rate) {
    return pass->batch.forward_only ? 0 : (float)rate;
}
