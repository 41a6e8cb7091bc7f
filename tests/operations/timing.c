/* Each operation's time beside its floor: the longer of its least traffic at the rate of a big copy
 * and its FLOPs at the rate of a big matmul. Operands are bf16; gradients and state are fp32. */
#include <stdio.h>

#include "tests/operations/harness.h"

typedef struct {
    const char *name;
    AttentionShape attention;
    int64_t hidden, mlp, vocabulary;
    int64_t chunk;                   /* tokens of the head at a time */
    int64_t copy_bytes, matmul_side; /* of the work that measures the rates */
    double seconds;                  /* to spend on each operation */
} Shape;

static const Shape QWEN = {"Qwen2.5-1.5B",
                           {.dtype = DTYPE_BF16,
                            .batch = 8,
                            .seq_len = 1024,
                            .heads = 12,
                            .kv_heads = 2,
                            .head_size = 128},
                           1536,
                           8960,
                           151936,
                           2048,
                           GIB,
                           8192,
                           0.1};
static const Shape TINY = {
    "tiny",
    {.dtype = DTYPE_BF16, .batch = 2, .seq_len = 32, .heads = 4, .kv_heads = 2, .head_size = 32},
    128,
    256,
    264,
    32,
    MIB,
    128,
    0};

typedef struct {
    const Shape *shape;
    int64_t tokens;
    double bytes_per_second, flops_per_second;
} Timer;

static void *random_array(DType dtype, int64_t count) {
    int64_t period = min64(count, 65521);
    return buffer_random("operand", dtype, period, divide_up(count, period), 1)->data;
}

static void *bf16_array(int64_t count) {
    return random_array(DTYPE_BF16, count);
}

static void *zero_array(DType dtype, int64_t count) {
    return buffer_random("operand", dtype, 1, count, 0)->data;
}

/* The ids 0 to count − 1, which are also their own sorted order. */
static void *counting_ids(int64_t count) {
    Buffer *ids = buffer_integers("ids", count, 1);
    for (int32_t t = 0; t < count; t++)
        ((int32_t *)ids->host)[t] = t;
    return ids->data;
}

static double seconds_per_call(Queue queue, const void *op, int64_t calls) {
    const Backend *backend = harness.backend;
    Event *from, *to;
    require(backend->event_create(harness.device, true, &from));
    require(backend->event_create(harness.device, true, &to));
    backend->record(harness.device, STREAM_COMPUTE, from);
    for (int64_t call = 0; call < calls; call++)
        queue(op);
    backend->record(harness.device, STREAM_COMPUTE, to);
    require(device_wait_event(harness.device, to));
    double seconds = backend->event_seconds(harness.device, from, to);
    backend->event_destroy(harness.device, from);
    backend->event_destroy(harness.device, to);
    return fmax(seconds / (double)calls, 1e-9);
}

static double measure(const Timer *timer, Queue queue, const void *op) {
    seconds_per_call(queue, op, 1); /* builds plans and loads kernels */
    double once = seconds_per_call(queue, op, 1);
    return seconds_per_call(queue, op, 1 + (int64_t)fmin(timer->shape->seconds / once, 500));
}

static void report(const Timer *timer, const char *name, Queue queue, const void *op, int64_t bytes,
                   int64_t flops) {
    double seconds = measure(timer, queue, op);
    double least =
        fmax((double)bytes / timer->bytes_per_second, (double)flops / timer->flops_per_second);
    printf("%-28s %12.1f %12.1f %8.2f\n", name, seconds * 1e6, least * 1e6, seconds / least);
    fflush(stdout);
}

static MatmulOperand bf16_operand(const void *data, int64_t stride, bool transposed) {
    return (MatmulOperand){data, DTYPE_BF16, stride, transposed, NULL};
}

static Matmul forward_matmul(int64_t tokens, int64_t out, int64_t in) {
    return (Matmul){.m = tokens,
                    .n = out,
                    .k = in,
                    .a = bf16_operand(bf16_array(tokens * in), in, false),
                    .b = bf16_operand(bf16_array(out * in), in, true),
                    .c = bf16_array(tokens * out),
                    .c_dtype = DTYPE_BF16,
                    .c_stride = out};
}

static void measure_rates(Timer *timer) {
    int64_t bytes = timer->shape->copy_bytes, side = timer->shape->matmul_side;
    Copy copy = {COPY_ON_DEVICE, bf16_array(bytes / 2), bf16_array(bytes / 2), bytes};
    Matmul matmul = forward_matmul(side, side, side);
    buffers_upload();
    timer->bytes_per_second = 2 * (double)bytes / measure(timer, queue_copy, &copy);
    timer->flops_per_second = 2 * pow((double)side, 3) / measure(timer, queue_matmul, &matmul);
    buffers_free();
}

static void time_matmuls(const Timer *timer, const char *layer, int64_t tokens, int64_t out,
                         int64_t in) {
    Matmul y = forward_matmul(tokens, out, in);
    void *d_x = bf16_array(tokens * in), *d_w = random_array(DTYPE_F32, out * in);
    const Matmul matmuls[] = {y,
                              {tokens, in, out, bf16_operand(y.c, out, false),
                               bf16_operand(y.b.data, in, false), d_x, DTYPE_BF16, in,
                               .accumulate = false},
                              {out, in, tokens, bf16_operand(y.c, out, true), y.a, d_w, DTYPE_F32,
                               in, .accumulate = true}};
    static const char *const kinds[] = {"forward", "input gradient", "weight gradient"};
    buffers_upload();
    for (int i = 0; i < COUNT_OF(matmuls); i++) {
        char name[64];
        snprintf(name, sizeof name, "%s %s", layer, kinds[i]);
        int64_t bytes = 2 * tokens * (in + out) + (matmuls[i].accumulate ? 8 : 2) * out * in;
        report(timer, name, queue_matmul, &matmuls[i], bytes, 2 * tokens * out * in);
    }
    buffers_free();
}

static Matmul fp8_matmul(int64_t m, int64_t n, int64_t k, DType a, DType c) {
    const float *scale = buffer_scalar("scale", 1)->data;
    return (Matmul){.m = m,
                    .n = n,
                    .k = k,
                    .a = {random_array(a, m * k), a, k, false, scale},
                    .b = {random_array(DTYPE_E4M3, n * k), DTYPE_E4M3, k, true, scale},
                    .c = random_array(c, m * n),
                    .c_dtype = c,
                    .c_stride = n,
                    .accumulate = c == DTYPE_F32,
                    .fast_accumulation = a == DTYPE_E4M3};
}

/* The floor is for twice the rate of bf16. */
static void time_fp8_matmuls(const Timer *timer) {
    const int64_t tokens = timer->tokens, in = timer->shape->mlp, out = timer->shape->hidden;
    const Matmul matmuls[] = {fp8_matmul(tokens, out, in, DTYPE_E4M3, DTYPE_BF16),
                              fp8_matmul(tokens, in, out, DTYPE_E5M2, DTYPE_BF16),
                              fp8_matmul(out, in, tokens, DTYPE_E5M2, DTYPE_F32)};
    static const char *const names[] = {"fp8 down forward", "fp8 down input gradient",
                                        "fp8 down weight gradient"};
    buffers_upload();
    for (int i = 0; i < COUNT_OF(matmuls); i++) {
        const Matmul *op = &matmuls[i];
        const int64_t bytes = op->k * (op->m + op->n) + (op->accumulate ? 8 : 2) * op->m * op->n;
        report(timer, names[i], queue_matmul, op, bytes, tokens * out * in);
    }
    buffers_free();
}

static void time_fp8_casts(const Timer *timer) {
    const int64_t tokens = timer->tokens, width = timer->shape->mlp, count = tokens * width;
    const Amax amax = {
        DTYPE_BF16, tokens, width, width, bf16_array(count), buffer_scalar("amax", 0)->data};
    Fp8Cast cast = {DTYPE_BF16,
                    DTYPE_E4M3,
                    tokens,
                    width,
                    width,
                    amax.x,
                    amax.amax,
                    zero_array(DTYPE_E4M3, count),
                    zero_array(DTYPE_E4M3, count),
                    zero_array(DTYPE_F32, 1)};
    const Fp8Pieces pieces = {.dtype = DTYPE_BF16,
                              .fp8_dtype = DTYPE_E4M3,
                              .piece_count = 1,
                              .counts = {count},
                              .in = {amax.x},
                              .amaxes = amax.amax,
                              .parts = 1,
                              .out = {cast.out},
                              .inverse_scales = cast.inverse_scale};
    buffers_upload();
    report(timer, "amax", queue_amax, &amax, 2 * count, 0);
    report(timer, "fp8 cast and transpose", queue_fp8_cast, &cast, 4 * count, 0);
    report(timer, "fp8 cast of pieces", queue_pieces_cast, &pieces, 3 * count, 0);
    cast.dtype = DTYPE_E4M3, cast.in = cast.out, cast.out = NULL;
    report(timer, "fp8 transpose", queue_fp8_cast, &cast, 2 * count, 0);
    buffers_free();
}

static void time_quantisation(const Timer *timer) {
    const int64_t width = timer->shape->mlp, count = timer->tokens * width;
    Compress op = {.dtype = DTYPE_BF16,
                   .bits = 8,
                   .count = count,
                   .columns = width,
                   .group = width,
                   .in = bf16_array(count),
                   .out = zero_array(DTYPE_BF16, count)};
    buffers_upload();
    report(timer, "quantise by token", queue_compress, &op, 4 * count, 0);
    op.group = 128;
    report(timer, "quantise in groups", queue_compress, &op, 4 * count, 0);
    buffers_free();
}

static void time_embedding(const Timer *timer) {
    int64_t tokens = timer->tokens, width = timer->shape->hidden, count = tokens * width;
    void *ids = counting_ids(tokens), *rows = bf16_array(count);
    EmbeddingForward forward = {DTYPE_BF16,        tokens, width, 0, tokens, ids,
                                bf16_array(count), rows,   false};
    EmbeddingBackward backward = {
        DTYPE_BF16, DTYPE_F32, tokens, width, 0,
        tokens,     ids,       ids,    rows,  zero_array(DTYPE_F32, count)};
    buffers_upload();
    report(timer, "embedding forward", queue_embedding_forward, &forward, 4 * count, 0);
    report(timer, "embedding backward", queue_embedding_backward, &backward, 10 * count, 0);
    buffers_free();
}

static void time_norm(const Timer *timer) {
    int64_t tokens = timer->tokens, width = timer->shape->hidden, count = tokens * width;
    NormForward forward = {.dtype = DTYPE_BF16,
                           .tokens = tokens,
                           .width = width,
                           .epsilon = 1e-6f,
                           .in = bf16_array(count),
                           .branch = bf16_array(count),
                           .weight = bf16_array(width),
                           .sum = bf16_array(count),
                           .out = bf16_array(count),
                           .inverse_rms = random_array(DTYPE_F32, tokens)};
    NormBackward backward = {.dtype = DTYPE_BF16,
                             .gradient_dtype = DTYPE_F32,
                             .tokens = tokens,
                             .width = width,
                             .x = forward.sum,
                             .d_out = forward.branch,
                             .weight = forward.weight,
                             .inverse_rms = forward.inverse_rms,
                             .d_residual = forward.in,
                             .d_in = forward.out,
                             .d_weight = random_array(DTYPE_F32, width)};
    buffers_upload();
    report(timer, "residual and norm forward", queue_norm_forward, &forward, 8 * count, 0);
    report(timer, "residual and norm backward", queue_norm_backward, &backward, 8 * count, 0);
    buffers_free();
}

static void time_attention(const Timer *timer) {
    const AttentionShape packed = attention_packed(timer->shape->attention), *shape = &packed;
    int64_t tokens = timer->tokens, width = attention_qkv_width(shape), size = shape->head_size;
    int64_t out_count = tokens * shape->heads * size, rotated = shape->heads + shape->kv_heads;
    Attention op = {.shape = packed,
                    .out = bf16_array(out_count),
                    .log_sum_exp = random_array(DTYPE_F32, tokens * shape->heads),
                    .d_out = bf16_array(out_count)};
    attention_point_into(&op, bf16_array(tokens * width), bf16_array(tokens * width));
    Rope rope = {.dtype = DTYPE_BF16,
                 .tokens = tokens,
                 .seq_len = shape->seq_len,
                 .heads = rotated,
                 .head_size = size,
                 .stride = width,
                 .rotated = size,
                 .x = op.d_q,
                 .table = zero_array(DTYPE_F32, shape->seq_len * size)};
    buffers_upload();
    report(timer, "rope", queue_rope, &rope, 4 * tokens * rotated * size, 0);
    /* Two matmuls forward and five backward, each over the causal half of the scores. */
    int64_t bytes = 2 * (tokens * width + out_count), flops = out_count * shape->seq_len;
    report(timer, "attention forward", queue_attention_forward, &op, bytes, 2 * flops);
    report(timer, "attention backward", queue_attention_backward, &op, 2 * bytes, 5 * flops);
    buffers_free();
}

static void time_swiglu(const Timer *timer) {
    int64_t count = timer->tokens * timer->shape->mlp;
    Swiglu op = {DTYPE_BF16,        timer->tokens,     timer->shape->mlp,     bf16_array(2 * count),
                 bf16_array(count), bf16_array(count), bf16_array(2 * count), .gate = GATE_SILU};
    buffers_upload();
    report(timer, "swiglu forward", queue_swiglu_forward, &op, 6 * count, 0);
    report(timer, "swiglu backward", queue_swiglu_backward, &op, 10 * count, 0);
    buffers_free();
}

/* What GPT-2 and its like add, at this model's sizes. */
static void time_extras(const Timer *timer) {
    int64_t tokens = timer->tokens, width = timer->shape->mlp, count = tokens * width;
    void *in = bf16_array(count), *out = bf16_array(count);
    Gelu gelu = {DTYPE_BF16, count, false, in, out, out, .d_in = bf16_array(count)};
    AddRows bias = {DTYPE_BF16, tokens, width, 1, 0, in, bf16_array(width), out, {0}};
    SumRows d_bias = {DTYPE_BF16, DTYPE_F32, tokens, width, 1, 0, in, zero_array(DTYPE_F32, width),
                      false,      {0},       0};
    Dropout dropout = {DTYPE_BF16, tokens, width, width, tokens, 0,    0,
                       0.1f,       1,      {0},   in,    out,    false};
    int64_t weights = round_up(width * timer->shape->hidden, NF4_BLOCK);
    Dequantize dequantize = {DTYPE_BF16, weights, random_array(DTYPE_F32, nf4_bytes(weights) / 4),
                             bf16_array(weights)};
    buffers_upload();
    report(timer, "gelu forward", queue_gelu_forward, &gelu, 4 * count, 0);
    report(timer, "gelu backward", queue_gelu_backward, &gelu, 6 * count, 0);
    report(timer, "bias forward", queue_add_rows, &bias, 4 * count, 0);
    report(timer, "bias backward", queue_sum_rows, &d_bias, 2 * count, 0);
    report(timer, "dropout", queue_dropout, &dropout, 4 * count, 0);
    report(timer, "dequantize", queue_dequantize, &dequantize, nf4_bytes(weights) + 2 * weights, 0);
    buffers_free();
}

static void time_loss(const Timer *timer) {
    int64_t tokens = timer->shape->chunk, classes = timer->shape->vocabulary;
    CrossEntropy op = {.dtype = DTYPE_BF16,
                       .tokens = tokens,
                       .classes = classes,
                       .stride = classes,
                       .scale = 1,
                       .logits = bf16_array(tokens * classes),
                       .targets = counting_ids(tokens),
                       .statistics = random_array(DTYPE_F32, 3 * tokens),
                       .losses = random_array(DTYPE_F32, tokens)};
    LossSum sum = {tokens,     op.losses,
                   op.targets, zero_array(DTYPE_F64, step_totals_values(MAX_NAMED_SUMS)),
                   NULL,       NULL};
    buffers_upload();
    report(timer, "logit statistics", queue_logit_statistics, &op, 2 * tokens * classes, 0);
    report(timer, "cross entropy", queue_cross_entropy, &op, 4 * tokens * classes, 0);
    report(timer, "loss sum", queue_loss_sum, &sum, 8 * tokens, 0);
    buffers_free();
}

static void time_optimizer(const Timer *timer) {
    int64_t count = 3 * timer->shape->hidden * timer->shape->mlp;
    Buffer *state = buffer_new("state", DTYPE_F64, sizeof(StepState) / sizeof(double), 1);
    *(StepState *)state->host =
        (StepState){.gradient_scale = 1, .correction1 = 1, .correction2 = 1};
    AdamW op = {.state_dtype = DTYPE_F32,
                .weight_dtype = DTYPE_BF16,
                .gradient_dtype = DTYPE_F32,
                .count = count,
                .master = random_array(DTYPE_F32, count),
                .first = random_array(DTYPE_F32, count),
                .second = zero_array(DTYPE_F32, count),
                .weight = bf16_array(count),
                .gradient = random_array(DTYPE_F32, count),
                .state = state->data,
                .lr = 1e-3,
                .beta1 = 0.9,
                .beta2 = 0.95,
                .epsilon = 1e-8,
                .rounding = {1, 0, 0, 1, 1}};
    SquareSum squares = {DTYPE_F32, count, op.gradient, zero_array(DTYPE_F64, 4)};
    Accumulate sum = {DTYPE_F32, count, op.gradient, op.master, op.rounding};
    buffers_upload();
    report(timer, "square sum", queue_square_sum, &squares, 4 * count, 0);
    report(timer, "adamw", queue_adamw, &op, 30 * count, 0);
    report(timer, "accumulate", queue_accumulate, &sum, 12 * count, 0);
    buffers_free();
}

void print_timings(bool tiny) {
    const Shape *shape = tiny ? &TINY : &QWEN;
    const AttentionShape packed = attention_packed(shape->attention), *attention = &packed;
    Timer timer = {.shape = shape, .tokens = attention->batch * attention->seq_len};
    require(harness_prepare(&(Workload){.dtype = attention->dtype,
                                        .attention = {packed},
                                        .attention_count = 1,
                                        .norm_width = shape->hidden,
                                        .fp8 = harness.has_fp8}));
    measure_rates(&timer);
    DeviceInfo info;
    harness.backend->describe(harness.device, &info);
    printf("%s, %d sequences of %d; attention: %s\n", shape->name, (int)attention->batch,
           (int)attention->seq_len, info.attention);
    printf("a copy moves %.4g GB/s and a matmul makes %.4g TFLOP/s\n", timer.bytes_per_second / 1e9,
           timer.flops_per_second / 1e12);
    printf("%-28s %12s %12s %8s\n", "operation", "time (us)", "floor (us)", "ratio");

    time_embedding(&timer);
    time_quantisation(&timer);
    time_norm(&timer);
    time_matmuls(&timer, "qkv", timer.tokens, attention_qkv_width(attention), shape->hidden);
    time_attention(&timer);
    time_matmuls(&timer, "output", timer.tokens, shape->hidden,
                 attention->heads * attention->head_size);
    time_matmuls(&timer, "gate and up", timer.tokens, 2 * shape->mlp, shape->hidden);
    time_swiglu(&timer);
    time_extras(&timer);
    time_matmuls(&timer, "down", timer.tokens, shape->hidden, shape->mlp);
    if (harness.has_fp8) {
        time_fp8_casts(&timer);
        time_fp8_matmuls(&timer);
    }
    time_matmuls(&timer, "head", shape->chunk, shape->vocabulary, shape->hidden);
    time_loss(&timer);
    time_optimizer(&timer);
}
