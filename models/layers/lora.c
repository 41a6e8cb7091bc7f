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

/* The As come first and side by side, so that one matmul can cover them. */
void lora_declare(const Declaration *at, const bool targets[MAX_LINEAR_PARTS], Linear *linear) {
    const LoraConfig *config = &at->config->lora;
    const LinearPart *parts = linear->parts;
    Lora *lora = &linear->lora;
    *lora = (Lora){
        .rank = config->rank,
        .first_column = declared_part(at, parts->weight).box.column,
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

/* A pair's columns of a [tokens, low_width()] buffer. */
static void *low_of(const Lora *lora, const Pass *pass, void *buffer, int pair) {
    return dtype_at(pass->dtype, buffer, pair * lora->rank);
}

void lora_rescale(const Pass *pass, float scale, int64_t rows, int64_t width, void *low) {
    if (scale == 1 || rows == 0)
        return;
    pass->device->backend->dropout(pass->device, &(Dropout){.dtype = pass->dtype,
                                                            .tokens = rows,
                                                            .width = width,
                                                            .stride = width,
                                                            .seq_len = pass->batch.seq_len,
                                                            .gain = scale,
                                                            .in = low,
                                                            .out = low});
}

static void rescale(const Lora *lora, const Pass *pass, void *low) {
    lora_rescale(pass, lora->scale, pass->tokens, low_width(lora), low);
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

/* The columns of `low` for the pairs from `first` to below `end`, before they are scaled. */
static void project(const Linear *linear, const Params *params, const Pass *pass, int first,
                    int end, const void *input) {
    const Lora *lora = &linear->lora;
    const void *a = params_weight(params, lora->pairs[first].a);
    pass->device->backend->matmul(
        pass->device, &(Matmul){.m = pass->tokens,
                                .n = (end - first) * lora->rank,
                                .k = linear->in,
                                .a = activation_operand(pass, input, linear->in_stride, false),
                                .b = activation_operand(pass, a, linear->in, true),
                                .c = low_of(lora, pass, pass->scratch->low, first),
                                .c_dtype = pass->dtype,
                                .c_stride = low_width(lora)});
}

void lora_forward(const Linear *linear, const Params *params, const Pass *pass, const void *x,
                  void *y) {
    const Lora *lora = &linear->lora;
    DType y_dtype = linear_result_dtype(linear, pass);
    if (lora->count == 0)
        return;
    for (int first = 0, end; first < lora->count; first = end) {
        end = run_end(lora, params, pass, first);
        project(linear, params, pass, first, end, input_of(linear, pass, first, x));
    }
    rescale(lora, pass, pass->scratch->low);
    for (int i = 0; i < lora->count; i++) {
        const LoraPair *pair = &lora->pairs[i];
        const void *low = low_of(lora, pass, pass->scratch->low, i);
        pass->device->backend->matmul(
            pass->device, &(Matmul){.m = pass->tokens,
                                    .n = pair->rows,
                                    .k = lora->rank,
                                    .a = activation_operand(pass, low, low_width(lora), false),
                                    .b = activation_operand(pass, params_weight(params, pair->b),
                                                            lora->rank, true),
                                    .c = dtype_at(y_dtype, y, pair->first),
                                    .c_dtype = y_dtype,
                                    .c_stride = linear->out,
                                    .accumulate = true});
    }
}

void lora_begin_backward(const Linear *linear, const Params *params, const Pass *pass,
                         const void *d_y) {
    const Lora *lora = &linear->lora;
    if (lora->count == 0)
        return;
    for (int i = 0; i < lora->count; i++) {
        const LoraPair *pair = &lora->pairs[i];
        const void *d_part = dtype_at(pass->dtype, d_y, pair->first);
        pass->device->backend->matmul(
            pass->device, &(Matmul){.m = pass->tokens,
                                    .n = lora->rank,
                                    .k = pair->rows,
                                    .a = activation_operand(pass, d_part, linear->out, false),
                                    .b = activation_operand(pass, params_weight(params, pair->b),
                                                            lora->rank, false),
                                    .c = low_of(lora, pass, pass->scratch->d_low, i),
                                    .c_dtype = pass->dtype,
                                    .c_stride = low_width(lora)});
    }
    rescale(lora, pass, pass->scratch->d_low);
}

void lora_weight_gradients(const Linear *linear, const Params *params, const Pass *pass,
                           const void *x, const void *d_y) {
    const Lora *lora = &linear->lora;
    if (lora->count == 0)
        return;
    for (int first = 0, end; first < lora->count; first = end) {
        end = run_end(lora, params, pass, first);
        const void *input = input_of(linear, pass, first, x);
        project(linear, params, pass, first, end, input);
        matrix_gradient(pass, params_gradient(params, lora->pairs[first].a),
                        &(Outer){.tokens = pass->tokens,
                                 .rows = (end - first) * lora->rank,
                                 .columns = linear->in,
                                 .d_y = low_of(lora, pass, pass->scratch->d_low, first),
                                 .d_y_stride = low_width(lora),
                                 .x = input,
                                 .x_stride = linear->in_stride});
    }
    rescale(lora, pass, pass->scratch->low);
    for (int i = 0; i < lora->count; i++)
        matrix_gradient(pass, params_gradient(params, lora->pairs[i].b),
                        &(Outer){.tokens = pass->tokens,
                                 .rows = lora->pairs[i].rows,
                                 .columns = lora->rank,
                                 .d_y = dtype_at(pass->dtype, d_y, lora->pairs[i].first),
                                 .d_y_stride = linear->out,
                                 .x = low_of(lora, pass, pass->scratch->low, i),
                                 .x_stride = low_width(lora)});
}

void lora_input_gradient(const Linear *linear, const Params *params, const Pass *pass, void *d_x) {
    const Lora *lora = &linear->lora;
    for (int first = 0, end; first < lora->count; first = end) {
        end = run_end(lora, params, pass, first);
        Dropout dropout = dropout_of(linear, pass, first);
        const void *d_low = low_of(lora, pass, pass->scratch->d_low, first);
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
