#include "models/layers/linear.h"

static MatmulOperand activations(const Pass *pass, const void *data, int64_t stride,
                                 bool transposed) {
    return (MatmulOperand){
        .data = data, .dtype = pass->dtype, .stride = stride, .transposed = transposed};
}

static MatmulOperand weights(const Linear *linear, const Params *params, bool transposed) {
    return (MatmulOperand){.data = params_weight(params, linear->weight),
                           .dtype = params_dtype(params, linear->weight),
                           .stride = linear->in,
                           .transposed = transposed};
}

void linear_forward(const Linear *linear, const Params *params, const Pass *pass, int64_t tokens,
                    const void *x, void *y) {
    const Backend *backend = pass->device->backend;
    const Matmul matmul = {.m = tokens,
                           .n = linear->out,
                           .k = linear->in,
                           .a = activations(pass, x, linear->in_stride, false),
                           .b = weights(linear, params, true),
                           .c = y,
                           .c_dtype = pass->dtype,
                           .c_stride = linear->out};
    const void *bias = params_weight(params, linear->bias);
    if (bias && backend->biased_matmul) {
        backend->biased_matmul(pass->device, &(BiasedMatmul){matmul, bias});
        return;
    }
    backend->matmul(pass->device, &matmul);
    if (bias)
        backend->add_rows(pass->device, &(AddRows){.dtype = pass->dtype,
                                                   .tokens = tokens,
                                                   .width = linear->out,
                                                   .period = 1,
                                                   .in = y,
                                                   .rows = bias,
                                                   .out = y});
}

void added_rows_gradient(int tensor, const Params *params, const Pass *pass, SumRows rows) {
    Gradient gradient = params_gradient(params, tensor);
    if (!gradient.data)
        return;
    rows.dtype = pass->dtype;
    rows.gradient_dtype = gradient.dtype;
    rows.sums = gradient.data;
    rows.accumulate = gradient.accumulate;
    pass->device->backend->sum_rows(pass->device, &rows);
}

void linear_weight_gradient(const Linear *linear, const Params *params, const Pass *pass,
                            int64_t tokens, const void *x, const void *d_y, int64_t first,
                            int64_t end) {
    if (first == 0)
        added_rows_gradient(
            linear->bias, params, pass,
            (SumRows){.tokens = tokens, .width = linear->out, .period = 1, .x = d_y});
    Gradient d_weight = params_gradient(params, linear->weight);
    if (!d_weight.data)
        return;
    pass->device->backend->matmul(
        pass->device,
        &(Matmul){.m = end - first,
                  .n = linear->in,
                  .k = tokens,
                  .a = activations(pass, dtype_at(pass->dtype, d_y, first), linear->out, true),
                  .b = activations(pass, x, linear->in_stride, false),
                  .c = dtype_at(d_weight.dtype, d_weight.data, first * linear->in),
                  .c_dtype = d_weight.dtype,
                  .c_stride = linear->in,
                  .accumulate = d_weight.accumulate});
}

void linear_input_gradient(const Linear *linear, const Params *params, const Pass *pass,
                           int64_t tokens, const void *d_y, void *d_x) {
    pass->device->backend->matmul(pass->device,
                                  &(Matmul){.m = tokens,
                                            .n = linear->in,
                                            .k = linear->out,
                                            .a = activations(pass, d_y, linear->out, false),
                                            .b = weights(linear, params, false),
                                            .c = d_x,
                                            .c_dtype = pass->dtype,
                                            .c_stride = linear->in_stride});
}

void linear_backward(const Linear *linear, const Params *params, const Pass *pass, int64_t tokens,
                     const void *x, const void *d_y, void *d_x) {
    linear_weight_gradient(linear, params, pass, tokens, x, d_y, 0, linear->out);
    linear_input_gradient(linear, params, pass, tokens, d_y, d_x);
}
