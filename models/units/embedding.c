/* The embedding. Each tensor rank looks up the ids in its part of the vocabulary and gives zeros
 * for the rest, so its result is summed like any split product's. */
#include "models/layers/layers.h"

static Branch embedding_branch(const Decoder *decoder) {
    return (Branch){positions_tensor(decoder->config),
                    decoder->batch.first_position,
                    decoder->batch.seq_len,
                    dropout_rate(decoder, decoder->config->embedding_dropout),
                    mask_place(decoder, 0, MASK_EMBEDDING),
                    decoder->batch.documents};
}

void embedding_forward(Decoder *decoder, const void *weights) {
    const Placement *table = &decoder->layout->placements[EMBEDDING_TENSOR];
    DType dtype = decoder->settings.dtype;
    decoder->device->backend->embedding_forward(
        decoder->device, &(EmbeddingForward){.dtype = dtype,
                                             .tokens = decoder->tokens,
                                             .width = decoder->config->hidden,
                                             .first_id = table->box.row,
                                             .table_rows = table->box.rows,
                                             .ids = decoder->batch.inputs,
                                             .table = dtype_at(dtype, weights, table->offset),
                                             .out = decoder->exchange});
    Branch branch = embedding_branch(decoder);
    branch_forward(decoder, &(UnitData){.weights = weights}, &branch);
}

void embedding_backward(Decoder *decoder, GradientTarget gradients) {
    const Placement *table = &decoder->layout->placements[EMBEDDING_TENSOR];
    Device *device = decoder->device;
    DType dtype = decoder->settings.gradient_dtype;
    int64_t hidden = decoder->config->hidden;
    void *d_table = dtype_at(dtype, gradients.data, table->offset);
    /* A tied head has already written its gradient here. */
    if (!gradients.accumulate && !decoder->config->tied)
        device->backend->zero(device, STREAM_COMPUTE, d_table,
                              table->share * hidden * dtype_size(dtype));
    UnitData unit = {.gradients = gradients};
    Branch branch = embedding_branch(decoder);
    int64_t unused = decoder->config->max_positions - branch.period;
    if (!gradients.accumulate && branch.addend != NO_TENSOR && unused > 0)
        device->backend->zero(
            device, STREAM_COMPUTE,
            dtype_at(dtype, gradient_of(decoder, &unit, branch.addend), branch.period * hidden),
            unused * hidden * dtype_size(dtype));
    const void *d_out = branch_backward(decoder, &unit, &branch);
    device->backend->embedding_backward(device,
                                        &(EmbeddingBackward){.dtype = decoder->settings.dtype,
                                                             .gradient_dtype = dtype,
                                                             .tokens = decoder->tokens,
                                                             .width = hidden,
                                                             .first_id = table->box.row,
                                                             .table_rows = table->box.rows,
                                                             .ids = decoder->batch.inputs,
                                                             .order = decoder->batch.order,
                                                             .d_out = d_out,
                                                             .d_table = d_table});
}
