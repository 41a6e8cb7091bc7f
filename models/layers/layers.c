#include "models/layers/layers.h"

const void *weight_of(const Decoder *decoder, const UnitData *unit, int tensor) {
    return dtype_at(decoder->settings.dtype, unit->weights,
                    decoder->layout->placements[tensor].offset);
}

void *gradient_of(const Decoder *decoder, const UnitData *unit, int tensor) {
    return dtype_at(decoder->settings.gradient_dtype, unit->gradients.data,
                    decoder->layout->placements[tensor].offset);
}

/* The gradient of a tensor whose rows were added to `x`. `op` has the sizes and x. */
static void sum_rows_into(Decoder *decoder, const UnitData *unit, int tensor, SumRows op) {
    op.dtype = decoder->settings.dtype;
    op.gradient_dtype = decoder->settings.gradient_dtype;
    op.sums = gradient_of(decoder, unit, tensor);
    op.accumulate = unit->gradients.accumulate;
    decoder->device->backend->sum_rows(decoder->device, &op);
}

void linear_forward(Decoder *decoder, const UnitData *unit, Linear linear, const void *x, void *y) {
    const Backend *backend = decoder->device->backend;
    DType dtype = decoder->settings.dtype;
    const Matmul product = {
        .c_dtype = dtype,
        .m = linear.tokens,
        .n = linear.out,
        .k = linear.in,
        .a = {x, dtype, linear.in_stride, false, NULL},
        .b = {weight_of(decoder, unit, linear.tensor), dtype, linear.in, true, NULL},
        .c = y,
        .c_stride = linear.out};
    const void *bias = linear.bias == NO_TENSOR ? NULL : weight_of(decoder, unit, linear.bias);
    if (bias && backend->biased_matmul) {
        backend->biased_matmul(decoder->device, &(BiasedMatmul){product, bias});
        return;
    }
    backend->matmul(decoder->device, &product);
    if (bias)
        backend->add_rows(decoder->device, &(AddRows){.dtype = dtype,
                                                      .tokens = linear.tokens,
                                                      .width = linear.out,
                                                      .period = 1,
                                                      .in = y,
                                                      .rows = bias,
                                                      .out = y});
}

static void bias_gradient(Decoder *decoder, const UnitData *unit, Linear linear, const void *d_y) {
    if (linear.bias != NO_TENSOR)
        sum_rows_into(
            decoder, unit, linear.bias,
            (SumRows){.tokens = linear.tokens, .width = linear.out, .period = 1, .x = d_y});
}

/* Of the weight's rows from `first` to below `end`. */
static void weight_gradient(Decoder *decoder, const UnitData *unit, Linear linear, const void *x,
                            const void *d_y, int64_t first, int64_t end) {
    DType dtype = decoder->settings.dtype, gradient_dtype = decoder->settings.gradient_dtype;
    void *d_weight = gradient_of(decoder, unit, linear.tensor);
    decoder->device->backend->matmul(
        decoder->device,
        &(Matmul){.c_dtype = gradient_dtype,
                  .m = end - first,
                  .n = linear.in,
                  .k = linear.tokens,
                  .a = {dtype_at(dtype, d_y, first), dtype, linear.out, true, NULL},
                  .b = {x, dtype, linear.in_stride, false, NULL},
                  .c = dtype_at(gradient_dtype, d_weight, first * linear.in),
                  .c_stride = linear.in,
                  .accumulate = unit->gradients.accumulate});
}

static void input_gradient(Decoder *decoder, const UnitData *unit, Linear linear, const void *d_y,
                           void *d_x) {
    DType dtype = decoder->settings.dtype;
    decoder->device->backend->matmul(
        decoder->device,
        &(Matmul){.c_dtype = dtype,
                  .m = linear.tokens,
                  .n = linear.in,
                  .k = linear.out,
                  .a = {d_y, dtype, linear.out, false, NULL},
                  .b = {weight_of(decoder, unit, linear.tensor), dtype, linear.in, false, NULL},
                  .c = d_x,
                  .c_stride = linear.in_stride});
}

void linear_backward(Decoder *decoder, const UnitData *unit, Linear linear, const void *x,
                     const void *d_y, void *d_x) {
    bias_gradient(decoder, unit, linear, d_y);
    weight_gradient(decoder, unit, linear, x, d_y, 0, linear.out);
    input_gradient(decoder, unit, linear, d_y, d_x);
}

/* This rank's rows of a [tokens, hidden] buffer. */
static void *own_rows(const Decoder *decoder, const void *buffer) {
    return dtype_at(decoder->settings.dtype, buffer, decoder->own_first * decoder->config->hidden);
}

/* Rows past the last token fill the last rank's share. They travel, and nothing reads them. */
static void exchange_tokens(Decoder *decoder, ExchangeKind kind, void *buffer, bool beside) {
    tensor_parallel_exchange(&decoder->parallel,
                             &(Exchange){kind, decoder->settings.dtype,
                                         decoder->share * decoder->config->hidden, buffer, beside});
}

MaskPlace mask_place(const Decoder *decoder, int layer, MaskSite site) {
    const MicroBatch *batch = &decoder->batch;
    int64_t first_head = decoder->layout->mesh->place.tensor * decoder->attention.heads;
    return (MaskPlace){random_key(batch->mask_key, (uint64_t)layer * MASK_SITES + site),
                       batch->first_sequence, batch->sequence_step,
                       site == MASK_PROBABILITIES ? first_head : 0};
}

float dropout_rate(const Decoder *decoder, double rate) {
    return decoder->batch.forward_only ? 0 : (float)rate;
}

/* Of `count` tokens from `first` on, from one [tokens, hidden] buffer into `exchange`. */
static void drop(Decoder *decoder, const Branch *branch, const void *from, int64_t first,
                 int64_t count) {
    DType dtype = decoder->settings.dtype;
    int64_t hidden = decoder->config->hidden;
    decoder->device->backend->dropout(
        decoder->device, &(Dropout){.dtype = dtype,
                                    .tokens = count,
                                    .width = hidden,
                                    .seq_len = decoder->batch.seq_len,
                                    .first = first,
                                    .rate = branch->rate,
                                    .place = branch->place,
                                    .in = dtype_at(dtype, from, first * hidden),
                                    .out = dtype_at(dtype, decoder->exchange, first * hidden)});
}

void branch_forward(Decoder *decoder, const UnitData *unit, const Branch *branch) {
    DType dtype = decoder->settings.dtype;
    int64_t hidden = decoder->config->hidden;
    void *own = own_rows(decoder, decoder->exchange);
    exchange_tokens(decoder, EXCHANGE_SUM, decoder->exchange, false);
    if (branch->addend != NO_TENSOR) {
        const void *rows =
            dtype_at(dtype, weight_of(decoder, unit, branch->addend), branch->first_row * hidden);
        decoder->device->backend->add_rows(decoder->device,
                                           &(AddRows){.dtype = dtype,
                                                      .tokens = decoder->own_count,
                                                      .width = hidden,
                                                      .period = branch->period,
                                                      .first = decoder->own_first,
                                                      .in = own,
                                                      .rows = rows,
                                                      .out = own,
                                                      .documents = branch->documents});
    }
    if (branch->rate > 0)
        drop(decoder, branch, decoder->exchange, decoder->own_first, decoder->own_count);
}

/* Without tensor parallelism the product is already the whole sum, and can take the bias. */
void linear_branch_forward(Decoder *decoder, const UnitData *unit, Linear linear, const void *x,
                           Branch branch) {
    if (decoder->layout->mesh->size.tensor == 1)
        linear.bias = branch.addend, branch.addend = NO_TENSOR;
    linear_forward(decoder, unit, linear, x, decoder->exchange);
    branch_forward(decoder, unit, &branch);
}

/* No backward pass needs this sum, so it goes to the head's buffer, which is free until the end. */
void branch_add(Decoder *decoder) {
    decoder->device->backend->add_rows(decoder->device,
                                       &(AddRows){.dtype = decoder->settings.dtype,
                                                  .tokens = decoder->own_count,
                                                  .width = decoder->config->hidden,
                                                  .period = decoder->own_count,
                                                  .in = decoder->residual,
                                                  .rows = own_rows(decoder, decoder->exchange),
                                                  .out = decoder->final});
    decoder->residual = decoder->final;
}

const void *branch_backward(Decoder *decoder, const UnitData *unit, const Branch *branch) {
    const void *gradient = decoder->d_residual;
    if (branch->rate > 0) {
        drop(decoder, branch, gradient, 0, decoder->tokens);
        gradient = decoder->exchange;
    }
    if (branch->addend != NO_TENSOR)
        sum_rows_into(decoder, unit, branch->addend,
                      (SumRows){.tokens = decoder->own_count,
                                .width = decoder->config->hidden,
                                .period = branch->period,
                                .first = decoder->own_first,
                                .x = own_rows(decoder, gradient),
                                .documents = branch->documents});
    return gradient;
}

static float *means_of(const Decoder *decoder, Norm norm) {
    return norm.bias == NO_TENSOR ? NULL : norm.scale + decoder->share;
}

static void normalise(Decoder *decoder, const UnitData *unit, Norm norm, const void *in,
                      const void *branch) {
    decoder->device->backend->norm_forward(
        decoder->device,
        &(NormForward){.dtype = decoder->settings.dtype,
                       .tokens = decoder->own_count,
                       .width = decoder->config->hidden,
                       .epsilon = (float)decoder->config->norm_epsilon,
                       .in = in,
                       .branch = branch,
                       .weight = weight_of(decoder, unit, norm.tensor),
                       .sum = norm.input,
                       .out = own_rows(decoder, norm.normed),
                       .inverse_rms = norm.scale,
                       .mean = means_of(decoder, norm),
                       .bias =
                           norm.bias == NO_TENSOR ? NULL : weight_of(decoder, unit, norm.bias)});
}

void norm_add_forward(Decoder *decoder, const UnitData *unit, Norm norm) {
    const void *residual = decoder->residual, *branch = own_rows(decoder, decoder->exchange);
    decoder->residual = norm.input;
    if (residual) {
        normalise(decoder, unit, norm, residual, branch);
        exchange_tokens(decoder, EXCHANGE_GATHER, norm.normed, false);
        return;
    }
    int64_t bytes =
        decoder->own_count * decoder->config->hidden * dtype_size(decoder->settings.dtype);
    decoder->device->backend->copy(decoder->device, STREAM_COMPUTE,
                                   &(Copy){COPY_ON_DEVICE, norm.input, branch, bytes});
    norm_forward(decoder, unit, norm);
}

void norm_forward(Decoder *decoder, const UnitData *unit, Norm norm) {
    normalise(decoder, unit, norm, norm.input, NULL);
    exchange_tokens(decoder, EXCHANGE_GATHER, norm.normed, false);
}

void norm_recompute(Decoder *decoder, const UnitData *unit, Norm norm) {
    normalise(decoder, unit, norm, norm.input, NULL);
    exchange_tokens(decoder, EXCHANGE_GATHER, norm.normed, true);
}

/* From this rank's rows of `exchange` into its rows of d_residual. */
static void norm_backward(Decoder *decoder, const UnitData *unit, Norm norm, bool starts) {
    void *d_own = own_rows(decoder, decoder->d_residual);
    const void *d_out = own_rows(decoder, decoder->exchange);
    if (norm.bias != NO_TENSOR)
        sum_rows_into(decoder, unit, norm.bias,
                      (SumRows){.tokens = decoder->own_count,
                                .width = decoder->config->hidden,
                                .period = 1,
                                .x = d_out});
    decoder->device->backend->norm_backward(
        decoder->device, &(NormBackward){.dtype = decoder->settings.dtype,
                                         .gradient_dtype = decoder->settings.gradient_dtype,
                                         .tokens = decoder->own_count,
                                         .width = decoder->config->hidden,
                                         .x = norm.input,
                                         .d_out = d_out,
                                         .weight = weight_of(decoder, unit, norm.tensor),
                                         .inverse_rms = norm.scale,
                                         .mean = means_of(decoder, norm),
                                         .d_residual = starts ? NULL : d_own,
                                         .d_in = d_own,
                                         .d_weight = gradient_of(decoder, unit, norm.tensor),
                                         .accumulate = unit->gradients.accumulate});
}

/* Nothing waits for the weight's gradient, so with tensor parallelism it is what runs beside the
 * exchanges: half of its rows beside each. */
void normed_linear_backward(Decoder *decoder, const NormedLinear *op) {
    const Linear linear = op->linear;
    void *d_x = dtype_at(decoder->settings.dtype, decoder->exchange, op->first * linear.in);
    const void *x = dtype_at(decoder->settings.dtype, op->norm.normed, op->first * linear.in);
    if (decoder->layout->mesh->size.tensor == 1) {
        linear_backward(decoder, op->linear_unit, linear, x, op->d_y, d_x);
        norm_backward(decoder, op->norm_unit, op->norm, op->starts);
        return;
    }
    int64_t half =
        op->gathers ? min64(round_up(divide_up(linear.out, 2), 8), linear.out) : linear.out;
    input_gradient(decoder, op->linear_unit, linear, op->d_y, d_x);
    tensor_parallel_finish(&decoder->parallel); /* for norm_recompute() */
    exchange_tokens(decoder, EXCHANGE_SUM, decoder->exchange, true);
    bias_gradient(decoder, op->linear_unit, linear, op->d_y);
    weight_gradient(decoder, op->linear_unit, linear, x, op->d_y, 0, half);
    tensor_parallel_finish(&decoder->parallel);
    norm_backward(decoder, op->norm_unit, op->norm, op->starts);
    if (op->gathers)
        exchange_tokens(decoder, EXCHANGE_GATHER, decoder->d_residual, true);
    if (half < linear.out)
        weight_gradient(decoder, op->linear_unit, linear, x, op->d_y, half, linear.out);
    tensor_parallel_finish(&decoder->parallel);
}
