#include "models/layers/linear.h"

#include "models/layers/linear_fp8.h"
#include "models/layers/linear_weights.h"
#include "models/layers/lora.h"
#include "models/layers/token_rows.h"

Linear linear_of(const Declaration *at, const int *weights, const int *biases, int count) {
    Linear linear = {.part_count = count,
                     .rounding = input_rounding_of(at->config, at->table, weights[0])};
    for (int i = 0; i < count; i++) {
        Placement part = declared_part(at, weights[i]);
        bool by_columns = at->table->tensors[weights[i]].split == SPLIT_COLUMNS;
        linear.parts[i] = (LinearPart){weights[i], biases ? biases[i] : NO_TENSOR, linear.out,
                                       by_columns ? part.box.rows : part.share};
        linear.out += linear.parts[i].rows;
        linear.in = part.box.columns;
        linear.in_stride = by_columns ? part.share : part.box.columns;
    }
    return linear;
}

Linear linear_declare_whole(const Declaration *at, const char *prefix, const char *module,
                            EncoderHead head, int64_t out) {
    Tensor matrix = {.rows = out, .columns = at->config->hidden, .head = head};
    int weight = declare_tensor(at, prefix, module, matrix);
    int bias = declare_tensor(at, prefix, module, bias_of(matrix));
    return linear_of(at, &weight, &bias, 1);
}

void linear_need(const Linear *linear, const Params *params, LinearNeeds *needs) {
    linear_weights_need(linear, params, needs);
    lora_need(linear, needs);
    fp8_need(linear, params, &needs->fp8);
    if (linear->rounding)
        needs->rounded = max64(needs->rounded, linear->in_stride);
}

static void multiply_and_add_bias(const Pass *pass, const Matmul *matmul, const void *bias) {
    const Backend *backend = pass->device->backend;
    if (bias && backend->biased_matmul) {
        backend->biased_matmul(pass->device, &(BiasedMatmul){*matmul, bias});
        return;
    }
    backend->matmul(pass->device, matmul);
    if (bias)
        backend->add_rows(pass->device, &(AddRows){.dtype = pass->dtype,
                                                   .tokens = matmul->m,
                                                   .width = matmul->n,
                                                   .period = 1,
                                                   .in = matmul->c,
                                                   .rows = bias,
                                                   .out = matmul->c});
}

static Matmul forward_matmul(const Linear *linear, const Params *params, const Pass *pass,
                             int64_t tokens, const void *x, void *y) {
    if (linear_is_fp8(linear, pass))
        return fp8_forward_matmul(linear, params, pass, tokens, x, y);
    MatmulOperand matrix = linear_matrix(linear, params, pass);
    matrix.transposed = true;
    return (Matmul){.m = tokens,
                    .n = linear->out,
                    .k = linear->in,
                    .a = activation_operand(pass, x, linear->in_stride, false),
                    .b = matrix,
                    .c = y,
                    .c_dtype = linear_result_dtype(linear, pass),
                    .c_stride = linear->out};
}

void linear_forward(const Linear *linear, const Params *params, const Pass *pass, int64_t tokens,
                    const void *x, void *y) {
    x = rounded_input(linear->rounding, pass, tokens, linear->in_stride, x);
    Matmul matmul = forward_matmul(linear, params, pass, tokens, x, y);
    multiply_and_add_bias(pass, &matmul, linear_bias(linear, params, pass));
    lora_forward(linear, params, pass, x, y);
}

static void sum_into(Gradient gradient, const Pass *pass, SumRows rows) {
    if (!gradient.data)
        return;
    rows.dtype = pass->dtype;
    rows.gradient_dtype = gradient.dtype;
    rows.sums = gradient.data;
    rows.accumulate = gradient.accumulate;
    pass->device->backend->sum_rows(pass->device, &rows);
}

void added_rows_gradient(int tensor, const Params *params, const Pass *pass, SumRows rows) {
    sum_into(params_gradient(params, tensor), pass, rows);
}

/* Where only some parts' biases train, each takes its share of the sums of all. */
static void bias_gradient(const Linear *linear, const Params *params, const Pass *pass,
                          int64_t tokens, const void *d_y) {
    SumRows rows = {.tokens = tokens, .width = linear->out, .period = 1, .x = d_y};
    if (linear_bias_is_whole(linear, params)) {
        added_rows_gradient(linear->parts[0].bias, params, pass, rows);
        return;
    }
    Device *device = pass->device;
    for (const LinearPart *part = linear->parts; part < linear->parts + linear->part_count;
         part++) {
        Gradient own = params_gradient(params, part->bias);
        if (!own.data)
            continue;
        sum_into((Gradient){pass->scratch->bias, own.dtype, false}, pass, rows);
        const void *share = dtype_at(own.dtype, pass->scratch->bias, part->first);
        if (own.accumulate)
            device->backend->accumulate(
                device, STREAM_COMPUTE,
                &(Accumulate){
                    .dtype = own.dtype, .count = part->rows, .x = share, .sum = own.data});
        else
            device->backend->copy(
                device, STREAM_COMPUTE,
                &(Copy){COPY_ON_DEVICE, own.data, share, part->rows * dtype_size(own.dtype)});
    }
}

/* Of the rows that begin at `first` of the layer's, and at `own_first` of the gradient's. `outer`
 * has their count, and is otherwise the whole layer's. */
static void rows_gradient(const Linear *linear, const Pass *pass, Gradient gradient,
                          int64_t own_first, int64_t first, Outer outer) {
    if (!gradient.data || outer.rows <= 0)
        return;
    gradient.data = dtype_at(gradient.dtype, gradient.data, own_first * outer.columns);
    outer.d_y = dtype_at(pass->dtype, outer.d_y, first);
    if (linear_is_fp8(linear, pass))
        fp8_matrix_gradient(linear, pass, gradient, first, &outer);
    else
        matrix_gradient(pass, gradient, &outer);
}

static void token_rows_gradient(const Linear *linear, const Params *params, const Pass *pass,
                                Outer outer) {
    const TokenRows *rows = &linear->token_rows;
    Gradient gradient = token_rows_open_gradient(rows, params, pass);
    for (int i = 0; i < token_run_count(rows); i++) {
        TokenRun run = token_run(rows, i);
        outer.rows = run.count;
        rows_gradient(linear, pass, gradient, run.own_first, run.first, outer);
    }
}

bool linear_reads_input(const Linear *linear, const Params *params) {
    return linear_matrix_trains(linear, params) || linear->lora.count > 0 ||
           linear->token_rows.lora;
}

/* One matmul covers the neighbouring parts of one parameter group. */
void linear_weight_gradient(const Linear *linear, const Params *params, const Pass *pass,
                            int64_t tokens, const void *x, const void *d_y, int64_t first,
                            int64_t end) {
    if (linear_reads_input(linear, params))
        x = rounded_input(linear->rounding, pass, tokens, linear->in_stride, x);
    Outer outer = {.tokens = tokens,
                   .columns = linear->in,
                   .d_y = d_y,
                   .d_y_stride = linear->out,
                   .x = x,
                   .x_stride = linear->in_stride};
    if (first == 0) {
        bias_gradient(linear, params, pass, tokens, d_y);
        lora_weight_gradients(linear, params, pass, x, d_y);
        token_rows_gradient(linear, params, pass, outer);
    }
    const LinearPart *past = linear->parts + linear->part_count;
    for (const LinearPart *part = linear->parts, *next = part; part < past; part = next) {
        while (next < past && params_share_group(params, part->weight, next->weight))
            next++;
        int64_t from = max64(first, part->first);
        outer.rows = min64(end, next < past ? next->first : linear->out) - from;
        rows_gradient(linear, pass, params_gradient(params, part->weight), from - part->first, from,
                      outer);
    }
}

static Matmul input_gradient_matmul(const Linear *linear, const Params *params, const Pass *pass,
                                    int64_t tokens, const void *d_y, void *d_x) {
    return (Matmul){.m = tokens,
                    .n = linear->in,
                    .k = linear->out,
                    .a = activation_operand(pass, d_y, linear->out, false),
                    .b = linear_matrix(linear, params, pass),
                    .c = d_x,
                    .c_dtype = pass->dtype,
                    .c_stride = linear->in_stride};
}

static void finish_input_gradient(const Linear *linear, const Params *params, const Pass *pass,
                                  int64_t tokens, const void *d_y, void *d_x) {
    if (linear_is_fp8(linear, pass)) {
        fp8_input_gradient(linear, params, pass, tokens, d_x);
    } else {
        Matmul matmul = input_gradient_matmul(linear, params, pass, tokens, d_y, d_x);
        pass->device->backend->matmul(pass->device, &matmul);
    }
    lora_input_gradient(linear, params, pass, d_x);
}

void linear_input_gradient(const Linear *linear, const Params *params, const Pass *pass,
                           int64_t tokens, const void *d_y, void *d_x) {
    lora_begin_backward(linear, params, pass, d_y);
    fp8_begin_backward(linear, params, pass, tokens, d_y);
    finish_input_gradient(linear, params, pass, tokens, d_y, d_x);
}

void linear_backward(const Linear *linear, const Params *params, const Pass *pass, int64_t tokens,
                     const void *x, const void *d_y, void *d_x) {
    lora_begin_backward(linear, params, pass, d_y);
    fp8_begin_backward(linear, params, pass, tokens, d_y);
    linear_weight_gradient(linear, params, pass, tokens, x, d_y, 0, linear->out);
    finish_input_gradient(linear, params, pass, tokens, d_y, d_x);
}

/* An adapter adds to the matmul's result, and FP8 needs the amax of GELU's. */
bool linear_takes_gelu(const Linear *linear, const Pass *pass) {
    return pass->device->backend->gelu_matmul && linear->lora.count == 0 && !pass->fp8 &&
           linear->in == linear->in_stride;
}

void linear_gelu_forward(const Linear *linear, const Params *params, const Pass *pass,
                         const void *x, void *y, void *out) {
    x = rounded_input(linear->rounding, pass, pass->tokens, linear->in_stride, x);
    Matmul matmul = forward_matmul(linear, params, pass, pass->tokens, x, out);
    pass->device->backend->gelu_matmul(
        pass->device, &(GeluMatmul){matmul, linear_bias(linear, params, pass), .in = y});
}

void linear_gelu_input_gradient(const Linear *linear, const Params *params, const Pass *pass,
                                const void *d_y, void *in, void *d_x) {
    Matmul matmul = input_gradient_matmul(linear, params, pass, pass->tokens, d_y, d_x);
    pass->device->backend->gelu_matmul(pass->device,
                                       &(GeluMatmul){matmul, .in = in, .backward = true});
}
