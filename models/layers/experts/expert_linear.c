#include "models/layers/experts/expert_linear.h"

#include "models/layers/linear_layer.h"

/* The elements of NF4 that are expanded at once, unless one expert has more: enough experts to fill
 * a GPU's streams. */
enum { EXPANDED_ELEMENTS = 1 << 25 };

static Stack declare_factor(const Declaration *at, int weight, TensorKind kind, int64_t out,
                            int64_t in) {
    int64_t experts = at->table->tensors[weight].stack;
    Tensor tensor = {.kind = kind,
                     .rows = experts * out,
                     .columns = in,
                     .stack = experts,
                     .split = SPLIT_EXPERTS};
    const char *name = kind == TENSOR_LORA_A ? "lora_A.weight" : "lora_B.weight";
    return (Stack){declare_adapter_tensor(at, weight, name, tensor), out, in};
}

ExpertLinear expert_linear_declare(const Declaration *at, int weight, int bias) {
    const Tensor tensor = at->table->tensors[weight];
    const LoraConfig *lora = &at->config->lora;
    int64_t out = tensor.rows / tensor.stack;
    ExpertLinear linear = {.weight = weight,
                           .bias = bias,
                           .experts = declared_part(at, weight).box.rows / out,
                           .in = tensor.columns,
                           .out = out,
                           .rounding = input_rounding_of(at->config, at->table, weight)};
    if (lora_adapts(lora, &tensor)) {
        int64_t rank = lora_size(lora, &tensor).rank;
        linear.a = declare_factor(at, weight, TENSOR_LORA_A, rank, linear.in);
        linear.b = declare_factor(at, weight, TENSOR_LORA_B, out, rank);
        linear.scale = (float)lora_scale(lora, &tensor);
    }
    return linear;
}

static int64_t rank_of(const ExpertLinear *linear) {
    return linear->a.out;
}

static int64_t expanded_experts(const ExpertLinear *linear) {
    return min64(max64(EXPANDED_ELEMENTS / (linear->out * linear->in), 1), linear->experts);
}

/* Experts need not begin or end with a block of NF4. */
void expert_linear_need(const ExpertLinear *linear, const Params *params, int64_t rows_per_token,
                        LinearNeeds *needs) {
    needs->low = max64(needs->low, rank_of(linear) * rows_per_token);
    if (linear->rounding)
        needs->rounded = max64(needs->rounded, linear->in * rows_per_token);
    if (params_cover(params, linear->weight))
        needs->matrix = max64(needs->matrix,
                              expanded_experts(linear) * linear->out * linear->in + 2 * NF4_BLOCK);
}

/* One call's context. */
typedef struct {
    const Params *params;
    const Pass *pass;
    ExpertRows rows;
} Call;

static Stack weights_of(const ExpertLinear *linear) {
    return (Stack){linear->weight, linear->out, linear->in};
}

/* A tensor with `each` elements an expert, from the call's first expert on. NULL for NO_TENSOR. */
static const void *values_of(const Call *call, int tensor, int64_t each) {
    const void *all = params_weight(call->params, tensor);
    return all ? dtype_at(call->pass->dtype, all, call->rows.first * each) : NULL;
}

static Gradient gradient_of(const Call *call, int tensor, int64_t each) {
    Gradient gradient = params_gradient(call->params, tensor);
    if (gradient.data)
        gradient.data = dtype_at(gradient.dtype, gradient.data, call->rows.first * each);
    gradient.accumulate |= call->rows.again;
    return gradient;
}

typedef enum { FORWARD, BACKWARD } Direction;

/* to = from · Wᵀ forward, and from · W backward. The matrices are left for the caller to name. */
static GroupedMatmul matmul_of(const Call *call, Stack stack, Direction direction, const void *from,
                               void *to) {
    const Pass *pass = call->pass;
    bool forward = direction == FORWARD;
    int64_t n = forward ? stack.out : stack.in, k = forward ? stack.in : stack.out;
    return (GroupedMatmul){.matmul = {.n = n,
                                      .k = k,
                                      .a = activation_operand(pass, from, k, false),
                                      .b = activation_operand(pass, NULL, stack.in, forward),
                                      .c = to,
                                      .c_dtype = pass->dtype,
                                      .c_stride = n},
                           .groups = call->rows.groups,
                           .matrix_stride = stack.out * stack.in};
}

static void multiply(const Call *call, int tensor, GroupedMatmul op) {
    op.matmul.b.data = values_of(call, tensor, op.matrix_stride);
    call->pass->device->backend->grouped_matmul(call->pass->device, &op);
}

/* Expands some neighbouring experts into the scratch, and gives where the first begins. */
static const void *expand(const ExpertLinear *linear, const Call *call, int64_t first,
                          int64_t count) {
    const Pass *pass = call->pass;
    const Nf4Block *blocks = params_weight(call->params, linear->weight);
    int64_t each = linear->out * linear->in;
    int64_t start = params_cover(call->params, linear->weight)->lead + first * each;
    int64_t lead = start % NF4_BLOCK;
    pass->device->backend->dequantize(
        pass->device, &(Dequantize){pass->dtype, round_up(lead + count * each, NF4_BLOCK),
                                    blocks + start / NF4_BLOCK, pass->scratch->matrix});
    return dtype_at(pass->dtype, pass->scratch->matrix, lead);
}

/* In NF4 the experts go a few at a time, and those without rows are never expanded. */
static void multiply_by_weights(const ExpertLinear *linear, const Call *call, GroupedMatmul op) {
    if (!params_cover(call->params, linear->weight)) {
        multiply(call, linear->weight, op);
        return;
    }
    const int32_t *sizes = op.groups.sizes;
    for (int64_t group = 0, row = 0, end; group < op.groups.count; group = max64(end, group + 1)) {
        int64_t limit = min64(group + expanded_experts(linear), op.groups.count);
        for (end = group; end < limit && sizes[end] > 0;)
            end++;
        if (end == group)
            continue;
        GroupedMatmul some = {grouped_matmul_part(&op, 0, row),
                              {end - group, sizes + group},
                              op.matrix_stride,
                              grouped_matmul_bias(&op, group)};
        some.matmul.b.data = expand(linear, call, call->rows.first + group, end - group);
        call->pass->device->backend->grouped_matmul(call->pass->device, &some);
        row += row_groups_total(some.groups);
    }
}

/* d_yᵀ · x for each expert, unless the stack is frozen. */
static void stack_gradient(const Call *call, Stack stack, const void *x, const void *d_y) {
    const Pass *pass = call->pass;
    Gradient gradient = gradient_of(call, stack.tensor, stack.out * stack.in);
    if (!gradient.data)
        return;
    pass->device->backend->grouped_matmul(
        pass->device,
        &(GroupedMatmul){.matmul = {.m = stack.out,
                                    .n = stack.in,
                                    .a = activation_operand(pass, d_y, stack.out, true),
                                    .b = activation_operand(pass, x, stack.in, false),
                                    .c = gradient.data,
                                    .c_dtype = gradient.dtype,
                                    .c_stride = stack.in,
                                    .accumulate = gradient.accumulate},
                         .groups = call->rows.groups,
                         .matrix_stride = stack.out * stack.in});
}

static void bias_gradient(const ExpertLinear *linear, const Call *call, const void *d_y) {
    const Pass *pass = call->pass;
    Gradient gradient = gradient_of(call, linear->bias, linear->out);
    if (gradient.data)
        pass->device->backend->grouped_sum_rows(
            pass->device, &(GroupedSumRows){pass->dtype, gradient.dtype, call->rows.groups,
                                            linear->out, d_y, gradient.data, gradient.accumulate});
}

/* Down to LoRA's rank, with its scale: through A forward, and through B backward. */
static void narrow(const ExpertLinear *linear, const Call *call, Direction direction,
                   const void *from, void *low) {
    Stack factor = direction == FORWARD ? linear->a : linear->b;
    multiply(call, factor.tensor, matmul_of(call, factor, direction, from, low));
    int64_t rows = row_groups_total(call->rows.groups);
    if (linear->scale != 1 && rows > 0)
        pass_scale(call->pass, (Scale){.tokens = rows,
                                       .width = rank_of(linear),
                                       .factor = linear->scale,
                                       .in = low,
                                       .out = low});
}

/* On through the other factor, and added to `to`. */
static void widen(const ExpertLinear *linear, const Call *call, Direction direction,
                  const void *low, void *to) {
    Stack factor = direction == FORWARD ? linear->b : linear->a;
    GroupedMatmul op = matmul_of(call, factor, direction, low, to);
    op.matmul.accumulate = true;
    multiply(call, factor.tensor, op);
}

static const void *input_of(const ExpertLinear *linear, const Call *call, const void *x) {
    return rounded_input(linear->rounding, call->pass, row_groups_total(call->rows.groups),
                         linear->in, x);
}

void expert_linear_forward(const ExpertLinear *linear, const Params *params, const Pass *pass,
                           ExpertRows rows, const void *x, void *y) {
    const Call call = {params, pass, rows};
    x = input_of(linear, &call, x);
    GroupedMatmul op = matmul_of(&call, weights_of(linear), FORWARD, x, y);
    op.bias = values_of(&call, linear->bias, linear->out);
    multiply_by_weights(linear, &call, op);
    if (rank_of(linear) && !pass->batch.without_lora) {
        narrow(linear, &call, FORWARD, x, pass->scratch->low);
        widen(linear, &call, FORWARD, pass->scratch->low, y);
    }
}

/* Leaves the gradient of LoRA's narrow result in the scratch, for the two below. */
static void begin_backward(const ExpertLinear *linear, const Call *call, const void *d_y) {
    if (rank_of(linear))
        narrow(linear, call, BACKWARD, d_y, call->pass->scratch->d_low);
}

static void finish_input_gradient(const ExpertLinear *linear, const Call *call, const void *d_y,
                                  void *d_x) {
    multiply_by_weights(linear, call, matmul_of(call, weights_of(linear), BACKWARD, d_y, d_x));
    if (rank_of(linear))
        widen(linear, call, BACKWARD, call->pass->scratch->d_low, d_x);
}

void expert_linear_weight_gradient(const ExpertLinear *linear, const Params *params,
                                   const Pass *pass, ExpertRows rows, const void *x,
                                   const void *d_y) {
    const Call call = {params, pass, rows};
    if (params_trains(params, linear->weight) || rank_of(linear))
        x = input_of(linear, &call, x);
    bias_gradient(linear, &call, d_y);
    stack_gradient(&call, weights_of(linear), x, d_y);
    if (rank_of(linear)) {
        narrow(linear, &call, FORWARD, x, pass->scratch->low);
        stack_gradient(&call, linear->a, x, pass->scratch->d_low);
        stack_gradient(&call, linear->b, pass->scratch->low, d_y);
    }
}

void expert_linear_input_gradient(const ExpertLinear *linear, const Params *params,
                                  const Pass *pass, ExpertRows rows, const void *d_y, void *d_x) {
    const Call call = {params, pass, rows};
    begin_backward(linear, &call, d_y);
    finish_input_gradient(linear, &call, d_y, d_x);
}

void expert_linear_backward(const ExpertLinear *linear, const Params *params, const Pass *pass,
                            ExpertRows rows, const void *x, const void *d_y, void *d_x) {
    const Call call = {params, pass, rows};
    begin_backward(linear, &call, d_y);
    expert_linear_weight_gradient(linear, params, pass, rows, x, d_y);
    finish_input_gradient(linear, &call, d_y, d_x);
}
