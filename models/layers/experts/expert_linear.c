#include "models/layers/experts/expert_linear.h"

#include "models/layers/linear_layer.h"

ExpertLinear expert_linear_declare(const Declaration *at, int weight, int bias) {
    const Tensor *tensor = &at->table->tensors[weight];
    int64_t out = tensor->rows / tensor->stack;
    return (ExpertLinear){.weight = weight,
                          .bias = bias,
                          .experts = declared_part(at, weight).box.rows / out,
                          .in = tensor->columns,
                          .out = out};
}

void expert_linear_need(const ExpertLinear *linear, const Params *params, int64_t rows_per_token,
                        LinearNeeds *needs) {
    (void)linear, (void)params, (void)rows_per_token, (void)needs;
}

/* A stacked tensor's values, from the rows' first expert on. */
static const void *weight_of(const Params *params, const Pass *pass, ExpertRows rows, int tensor,
                             int64_t each) {
    const void *all = params_weight(params, tensor);
    return all ? dtype_at(pass->dtype, all, rows.first * each) : NULL;
}

static Gradient gradient_of(const Params *params, ExpertRows rows, int tensor, int64_t each) {
    Gradient gradient = params_gradient(params, tensor);
    if (gradient.data)
        gradient.data = dtype_at(gradient.dtype, gradient.data, rows.first * each);
    gradient.accumulate |= rows.again;
    return gradient;
}

static void multiply(const ExpertLinear *linear, const Params *params, const Pass *pass,
                     ExpertRows rows, bool forward, const void *from, void *to) {
    int64_t each = linear->out * linear->in;
    int64_t n = forward ? linear->out : linear->in, k = each / n;
    const void *matrices = weight_of(params, pass, rows, linear->weight, each);
    pass->device->backend->grouped_matmul(
        pass->device,
        &(GroupedMatmul){.matmul = {.n = n,
                                    .k = k,
                                    .a = activation_operand(pass, from, k, false),
                                    .b = activation_operand(pass, matrices, linear->in, forward),
                                    .c = to,
                                    .c_dtype = pass->dtype,
                                    .c_stride = n},
                         .groups = rows.groups,
                         .matrix_stride = each,
                         .bias = forward ? weight_of(params, pass, rows, linear->bias, n) : NULL});
}

void expert_linear_forward(const ExpertLinear *linear, const Params *params, const Pass *pass,
                           ExpertRows rows, const void *x, void *y) {
    multiply(linear, params, pass, rows, true, x, y);
}

void expert_linear_backward(const ExpertLinear *linear, const Params *params, const Pass *pass,
                            ExpertRows rows, const void *x, const void *d_y, void *d_x) {
    const Backend *backend = pass->device->backend;
    Gradient bias = gradient_of(params, rows, linear->bias, linear->out);
    if (bias.data)
        backend->grouped_sum_rows(pass->device,
                                  &(GroupedSumRows){pass->dtype, bias.dtype, rows.groups,
                                                    linear->out, d_y, bias.data, bias.accumulate});
    Gradient weight = gradient_of(params, rows, linear->weight, linear->out * linear->in);
    if (weight.data)
        backend->grouped_matmul(
            pass->device,
            &(GroupedMatmul){.matmul = {.m = linear->out,
                                        .n = linear->in,
                                        .a = activation_operand(pass, d_y, linear->out, true),
                                        .b = activation_operand(pass, x, linear->in, false),
                                        .c = weight.data,
                                        .c_dtype = weight.dtype,
                                        .c_stride = linear->in,
                                        .accumulate = weight.accumulate},
                             .groups = rows.groups,
                             .matrix_stride = linear->out * linear->in});
    multiply(linear, params, pass, rows, false, d_y, d_x);
}
