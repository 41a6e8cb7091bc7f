#include "models/layers/lora.h"

static int declare_a(const Declaration *at, int weight, bool follows) {
    const Tensor *adapted = &at->table->tensors[weight];
    return declare_adapter_tensor(
        at, weight, "lora_A.weight",
        (Tensor){.kind = TENSOR_LORA_A,
                 .rows = at->config->lora.rank,
                 .columns = adapted->columns,
                 .split = adapted->split == SPLIT_COLUMNS ? SPLIT_COLUMNS : SPLIT_NONE,
                 .follows = follows});
}

static int declare_b(const Declaration *at, int weight) {
    const Tensor *adapted = &at->table->tensors[weight];
    HfLayout in_hf = adapted->in_hf;
    in_hf.transposed = false;
    return declare_adapter_tensor(
        at, weight, "lora_B.weight",
        (Tensor){.kind = TENSOR_LORA_B,
                 .rows = adapted->rows,
                 .columns = at->config->lora.rank,
                 .split = adapted->split == SPLIT_ROWS ? SPLIT_ROWS : SPLIT_NONE,
                 .by_kv_head = adapted->by_kv_head,
                 .follows = in_hf.part > 0,
                 .in_hf = in_hf});
}

int64_t lora_declared_width(const Declaration *at) {
    const Tensor *tensors = at->table->tensors;
    int64_t width = 0;
    for (int i = at->table->count - 1; i >= 0 && tensors[i].unit == at->unit; i--)
        if (tensors[i].kind == TENSOR_LORA_A && !tensors[i].stack)
            width += tensors[i].rows;
    return width;
}

/* The As come first and side by side, so that one matmul can cover them. */
void lora_declare(const Declaration *at, const bool targets[MAX_LINEAR_PARTS], Linear *linear) {
    const LoraConfig *config = &at->config->lora;
    const LinearPart *parts = linear->parts;
    Lora *lora = &linear->lora;
    *lora = (Lora){
        .rank = config->rank,
        .first_column = declared_part(at, parts->weight).box.column,
        .first_low = lora_declared_width(at),
        .scale = config->rank ? (float)lora_scale(config, &at->table->tensors[parts->weight]) : 0,
        .dropout = config->dropout};
    for (int i = 0, end; i < linear->part_count; i = end) {
        end = i + at->table->tensors[parts[i].weight].in_hf.parts;
        if (!targets[i])
            continue;
        lora->pairs[lora->count] =
            (LoraPair){.a = declare_a(at, parts[i].weight, lora->count > 0),
                       .first = parts[i].first,
                       .rows = parts[end - 1].first + parts[end - 1].rows - parts[i].first};
        lora->count++;
    }
    for (LoraPair *pair = lora->pairs; pair < lora->pairs + lora->count; pair++) {
        int weight = at->table->tensors[pair->a].adapts;
        pair->b = declare_b(at, weight);
        for (int part = 1; part < at->table->tensors[weight].in_hf.parts; part++)
            declare_b(at, weight + part);
    }
}

static int64_t low_width(const Lora *lora) {
    return lora->count * lora->rank;
}

void lora_need(const Linear *linear, LinearNeeds *needs) {
    needs->low = max64(needs->low, low_width(&linear->lora));
    if (linear->lora.count > 0 && linear->lora.dropout > 0)
        needs->dropped = max64(needs->dropped, linear->in_stride);
}

/* Where the pairs end whose As one matmul covers: those of one parameter group, unless each drops
 * other inputs. */
static int run_end(const Lora *lora, const Params *params, const Pass *pass, int first) {
    int end = first + 1;
    while (end < lora->count && pass_dropout(pass, lora->dropout) == 0 &&
           params_share_group(params, lora->pairs[first].a, lora->pairs[end].a))
        end++;
    return end;
}

static int64_t offset_of(const Params *params, int tensor) {
    return params->groups[params->table->tensors[tensor].group].layout.placements[tensor].offset;
}

/* From one pair's matrices to the next one's, in elements. */
typedef struct {
    int64_t b, y;
} Steps;

static Steps steps_to(const LoraPair *pair, const Params *params) {
    return (Steps){offset_of(params, pair->b) - offset_of(params, pair[-1].b),
                   pair->first - pair[-1].first};
}

/* Where the pairs end whose Bs one launch covers: those of one size that are evenly spaced, as
 * gate's and up's are. One matmul for unequal ones would need a block-diagonal copy of them, which
 * is a launch too. */
static int batch_end(const Lora *lora, const Params *params, int first) {
    const LoraPair *pairs = lora->pairs;
    int end = first + 1;
    for (; end < lora->count && pairs[end].rows == pairs[first].rows &&
           params_share_group(params, pairs[first].b, pairs[end].b);
         end++) {
        Steps wanted = steps_to(&pairs[first + 1], params), own = steps_to(&pairs[end], params);
        if (own.b != wanted.b || own.y != wanted.y)
            break;
    }
    return end;
}

static Steps batch_steps(const Lora *lora, const Params *params, int first, int end) {
    return end - first > 1 ? steps_to(&lora->pairs[first + 1], params) : (Steps){0};
}

static void multiply(const Pass *pass, const BatchedMatmul *op) {
    const Backend *backend = pass->device->backend;
    if (backend->batched_matmul) {
        backend->batched_matmul(pass->device, op);
        return;
    }
    for (int64_t i = 0; i < op->count; i++) {
        Matmul part = batched_matmul_part(op, i);
        backend->matmul(pass->device, &part);
        if (op->factor != 1)
            pass_scale(pass, (Scale){.tokens = part.m,
                                     .width = part.n,
                                     .in_stride = part.c_stride,
                                     .out_stride = part.c_stride,
                                     .factor = op->factor,
                                     .in = part.c,
                                     .out = part.c});
    }
}

/* A pair's columns of a [tokens, low_width()] buffer. */
static void *columns_of(const Lora *lora, const Pass *pass, void *buffer, int pair) {
    return dtype_at(pass->dtype, buffer, pair * lora->rank);
}

/* Each layer has room among the `lows` for all of this context rank's tokens. */
static void *low_of(const Lora *lora, const Pass *pass, int pair) {
    if (!pass->lows)
        return columns_of(lora, pass, pass->scratch->low, pair);
    ContextRun run = context_run(pass_mesh(pass), pass_all_tokens(pass));
    int64_t first = lora->first_low * run.count + (pass->first_token - run.first) * low_width(lora);
    return columns_of(lora, pass, dtype_at(pass->dtype, pass->lows, first), pair);
}

static void *d_low_of(const Lora *lora, const Pass *pass, int pair) {
    return columns_of(lora, pass, pass->scratch->d_low, pair);
}

static Dropout dropout_of(const Linear *linear, const Pass *pass, int pair) {
    const Lora *lora = &linear->lora;
    return (Dropout){.dtype = pass->dtype,
                     .tokens = pass->tokens,
                     .width = linear->in,
                     .stride = linear->in_stride,
                     .seq_len = pass->batch.seq_len,
                     .first = pass->first_token,
                     .first_column = lora->first_column,
                     .rate = pass_dropout(pass, lora->dropout),
                     .gain = 1,
                     .place = pass_adapter_mask_place(pass, lora->pairs[pair].a)};
}

/* What the pair's A multiplies. It lasts until the next call. */
static const void *input_of(const Linear *linear, const Pass *pass, int pair, const void *x) {
    Dropout op = dropout_of(linear, pass, pair);
    if (op.rate == 0)
        return x;
    op.in = x;
    op.out = pass->scratch->dropped;
    pass->device->backend->dropout(pass->device, &op);
    return op.out;
}

/* The columns of `low` for the pairs from `first` to below `end`. */
static void project(const Linear *linear, const Params *params, const Pass *pass, int first,
                    int end, const void *input) {
    const Lora *lora = &linear->lora;
    const void *a = params_weight(params, lora->pairs[first].a);
    Matmul matmul = {.m = pass->tokens,
                     .n = (end - first) * lora->rank,
                     .k = linear->in,
                     .a = activation_operand(pass, input, linear->in_stride, false),
                     .b = activation_operand(pass, a, linear->in, true),
                     .c = low_of(lora, pass, first),
                     .c_dtype = pass->dtype,
                     .c_stride = low_width(lora)};
    multiply(pass, &(BatchedMatmul){matmul, .count = 1, .factor = lora->scale});
}

static MatmulOperand b_operand(const Lora *lora, const Params *params, const Pass *pass, int pair,
                               bool transposed) {
    return activation_operand(pass, params_weight(params, lora->pairs[pair].b), lora->rank,
                              transposed);
}

/* A pair's columns of d_y. */
static MatmulOperand d_y_operand(const Linear *linear, const Pass *pass, const void *d_y, int pair,
                                 bool transposed) {
    return activation_operand(pass, dtype_at(pass->dtype, d_y, linear->lora.pairs[pair].first),
                              linear->out, transposed);
}

void lora_forward(const Linear *linear, const Params *params, const Pass *pass, const void *x,
                  void *y) {
    const Lora *lora = &linear->lora;
    if (pass->batch.without_lora)
        return;
    DType y_dtype = linear_result_dtype(linear, pass);
    for (int first = 0, end; first < lora->count; first = end) {
        end = run_end(lora, params, pass, first);
        project(linear, params, pass, first, end, input_of(linear, pass, first, x));
    }
    for (int first = 0, end; first < lora->count; first = end) {
        end = batch_end(lora, params, first);
        Steps steps = batch_steps(lora, params, first, end);
        Matmul matmul = {
            .m = pass->tokens,
            .n = lora->pairs[first].rows,
            .k = lora->rank,
            .a = activation_operand(pass, low_of(lora, pass, first), low_width(lora), false),
            .b = b_operand(lora, params, pass, first, true),
            .c = dtype_at(y_dtype, y, lora->pairs[first].first),
            .c_dtype = y_dtype,
            .c_stride = linear->out,
            .accumulate = true};
        multiply(pass, &(BatchedMatmul){matmul, end - first, .a_step = lora->rank,
                                        .b_step = steps.b, .c_step = steps.y, .factor = 1});
    }
}

void lora_begin_backward(const Linear *linear, const Params *params, const Pass *pass,
                         const void *d_y) {
    const Lora *lora = &linear->lora;
    for (int first = 0, end; first < lora->count; first = end) {
        end = batch_end(lora, params, first);
        Steps steps = batch_steps(lora, params, first, end);
        Matmul matmul = {.m = pass->tokens,
                         .n = lora->rank,
                         .k = lora->pairs[first].rows,
                         .a = d_y_operand(linear, pass, d_y, first, false),
                         .b = b_operand(lora, params, pass, first, false),
                         .c = d_low_of(lora, pass, first),
                         .c_dtype = pass->dtype,
                         .c_stride = low_width(lora)};
        multiply(pass, &(BatchedMatmul){matmul, end - first, .a_step = steps.y, .b_step = steps.b,
                                        .c_step = lora->rank, .factor = lora->scale});
    }
}

static void b_gradients(const Linear *linear, const Params *params, const Pass *pass,
                        const void *d_y) {
    const Lora *lora = &linear->lora;
    for (int first = 0, end; first < lora->count; first = end) {
        end = batch_end(lora, params, first);
        Gradient gradient = params_gradient(params, lora->pairs[first].b);
        if (!gradient.data)
            continue;
        Steps steps = batch_steps(lora, params, first, end);
        Matmul matmul = {
            .m = lora->pairs[first].rows,
            .n = lora->rank,
            .k = pass->tokens,
            .a = d_y_operand(linear, pass, d_y, first, true),
            .b = activation_operand(pass, low_of(lora, pass, first), low_width(lora), false),
            .c = gradient.data,
            .c_dtype = gradient.dtype,
            .c_stride = lora->rank,
            .accumulate = gradient.accumulate};
        multiply(pass, &(BatchedMatmul){matmul, end - first, .a_step = steps.y,
                                        .b_step = lora->rank, .c_step = steps.b, .factor = 1});
    }
}

void lora_weight_gradients(const Linear *linear, const Params *params, const Pass *pass,
                           const void *x, const void *d_y) {
    const Lora *lora = &linear->lora;
    for (int first = 0, end; first < lora->count; first = end) {
        end = run_end(lora, params, pass, first);
        const void *input = input_of(linear, pass, first, x);
        if (!pass->lows)
            project(linear, params, pass, first, end, input);
        matrix_gradient(pass, params_gradient(params, lora->pairs[first].a),
                        &(Outer){.tokens = pass->tokens,
                                 .rows = (end - first) * lora->rank,
                                 .columns = linear->in,
                                 .d_y = d_low_of(lora, pass, first),
                                 .d_y_stride = low_width(lora),
                                 .x = input,
                                 .x_stride = linear->in_stride});
    }
    b_gradients(linear, params, pass, d_y);
}

void lora_input_gradient(const Linear *linear, const Params *params, const Pass *pass, void *d_x) {
    const Lora *lora = &linear->lora;
    for (int first = 0, end; first < lora->count; first = end) {
        end = run_end(lora, params, pass, first);
        Dropout dropout = dropout_of(linear, pass, first);
        const void *d_low = d_low_of(lora, pass, first);
        const void *a = params_weight(params, lora->pairs[first].a);
        pass->device->backend->matmul(
            pass->device, &(Matmul){.m = pass->tokens,
                                    .n = linear->in,
                                    .k = (end - first) * lora->rank,
                                    .a = activation_operand(pass, d_low, low_width(lora), false),
                                    .b = activation_operand(pass, a, linear->in, false),
                                    .c = dropout.rate > 0 ? pass->scratch->dropped : d_x,
                                    .c_dtype = pass->dtype,
                                    .c_stride = linear->in_stride,
                                    .accumulate = dropout.rate == 0});
        if (dropout.rate == 0)
            continue;
        dropout.in = pass->scratch->dropped;
        dropout.out = d_x;
        dropout.accumulate = true;
        pass->device->backend->dropout(pass->device, &dropout);
    }
}
