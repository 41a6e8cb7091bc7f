#include "tests/operations/harness.h"

typedef struct {
    int64_t batch, seq_len, heads, value_size;
    double largest; /* of the sinks and the log-sum-exps */
    bool f32_gradient, accumulate;
} Case;

typedef struct {
    Buffer *sinks, *out, *log_sum_exp, *d_out, *d_sinks;
    AttentionSinks op;
} Operands;

static Operands make_operands(const Case *size, DType dtype) {
    const int64_t rows = size->batch * size->seq_len * size->heads;
    const DType gradient_dtype = size->f32_gradient ? DTYPE_F32 : dtype;
    Operands o;
    o.sinks = buffer_random("sinks", dtype, size->heads, 1, size->largest);
    o.out = buffer_random("out", dtype, rows * size->value_size, 1, 2);
    o.log_sum_exp = buffer_random("log_sum_exp", DTYPE_F32, rows, 1, size->largest);
    o.d_out = buffer_random("d_out", dtype, o.out->count, 1, 1);
    o.d_sinks = size->accumulate ? buffer_random("d_sinks", gradient_dtype, size->heads, 1, 1)
                                 : buffer_new("d_sinks", gradient_dtype, size->heads, 1);
    o.op = (AttentionSinks){.dtype = dtype,
                            .gradient_dtype = gradient_dtype,
                            .batch = size->batch,
                            .seq_len = size->seq_len,
                            .heads = size->heads,
                            .value_size = size->value_size,
                            .sinks = o.sinks->data,
                            .out = o.out->data,
                            .log_sum_exp = o.log_sum_exp->data,
                            .d_out = o.d_out->data,
                            .d_sinks = o.d_sinks->data,
                            .accumulate = size->accumulate};
    return o;
}

static int64_t statistic_of(const Case *size, int64_t token, int64_t head) {
    return (token / size->seq_len * size->heads + head) * size->seq_len + token % size->seq_len;
}

static void expect_forward(const Case *size, const Operands *o) {
    for (int64_t row = 0; row < o->log_sum_exp->count; row++) {
        const int64_t head = row % size->heads, at = statistic_of(size, row / size->heads, head);
        const double without = o->log_sum_exp->values[at], sink = o->sinks->values[head];
        const double with = log(exp(without) + exp(sink)), kept = exp(without - with);
        expect(o->log_sum_exp, at, with, exp_error(with));
        for (int64_t i = row * size->value_size; i < (row + 1) * size->value_size; i++) {
            const double out = o->out->values[i] * kept;
            expect(o->out, i, out, exp_error(without - sink) * fabs(out) + 0x1p-100);
        }
    }
}

static void expect_backward(const Case *size, const Operands *o) {
    const int64_t tokens = size->batch * size->seq_len;
    for (int64_t head = 0; head < size->heads; head++) {
        double sum = size->accumulate ? o->d_sinks->values[head] : 0, magnitude = fabs(sum);
        double slack = 0x1p-100;
        for (int64_t t = 0; t < tokens; t++) {
            const double exponent =
                o->sinks->values[head] - o->log_sum_exp->values[statistic_of(size, t, head)];
            const int64_t first = (t * size->heads + head) * size->value_size;
            for (int64_t i = first; i < first + size->value_size; i++) {
                const double term = exp(exponent) * o->out->values[i] * o->d_out->values[i];
                sum -= term;
                magnitude += fabs(term);
                slack += exp_error(exponent) * fabs(term);
            }
        }
        expect(o->d_sinks, head, sum, slack + sum_slack(tokens * size->value_size, magnitude));
    }
}

static void check_sinks(const void *parameters, DType dtype) {
    const Operands o = make_operands(parameters, dtype);
    expect_forward(parameters, &o);
    run(queue_sinks_forward, &o.op);
    expect_backward(parameters, &o);
    run(queue_sinks_backward, &o.op);
}

static void attention_sinks_join_each_softmax_of_their_head(void **state) {
    (void)state;
    static const Case cases[] = {{2, 9, 3, 70, 3, true, true},
                                 {1, 1, 1, 2, 3, false, false},
                                 {3, 37, 5, 64, 200, false, true},
                                 {1, 5, 2, 512, 3, true, false}};
    CHECK_CASES(check_sinks, cases, PLACE_BOTH);
}

/* The sinks work in place, so attention runs before them each time. */
typedef struct {
    Attention attention;
    AttentionSinks sinks;
} Attended;

static void queue_forward(const void *op) {
    queue_attention_forward(&((const Attended *)op)->attention);
    queue_sinks_forward(&((const Attended *)op)->sinks);
}

static void queue_backward(const void *op) {
    queue_attention_backward(&((const Attended *)op)->attention);
    queue_sinks_backward(&((const Attended *)op)->sinks);
}

static void gradients_with_sinks_match_finite_differences(void **state) {
    (void)state;
    if (harness.settings.attention == ATTENTION_CUDNN)
        skip(); /* differences need fp32 */
    const AttentionShape shape = attention_packed((AttentionShape){.dtype = DTYPE_F32,
                                                                   .batch = 2,
                                                                   .seq_len = 4,
                                                                   .heads = 2,
                                                                   .kv_heads = 1,
                                                                   .head_size = 2,
                                                                   .soft_cap = 1});
    Workload workload = {.dtype = DTYPE_F32, .norm_width = 1};
    workload_add_attention(&workload, &shape);
    require(harness_prepare(&workload));
    const Operands o = make_operands(&(Case){2, 4, 2, 2, 1, true, false}, DTYPE_F32);
    Buffer *qkv = buffer_random("qkv", DTYPE_F32, 8 * shape.q_stride, 1, 1.5);
    Buffer *d_qkv = buffer_new("d_qkv", DTYPE_F32, qkv->count, 1);
    Attended op = {
        {.shape = shape, .out = o.op.out, .log_sum_exp = o.op.log_sum_exp, .d_out = o.op.d_out},
        o.op};
    attention_point_into(&op.attention, qkv->data, d_qkv->data);
    expect_anything(o.out, 0, o.out->count);
    expect_anything(o.log_sum_exp, 0, o.log_sum_exp->count);
    run(queue_forward, &op);
    expect_anything(d_qkv, 0, d_qkv->count);
    expect_anything(o.d_sinks, 0, o.d_sinks->count);
    run(queue_backward, &op);
    check_derivative(&(Derivative){queue_forward, &op, qkv, o.out, o.d_out->values, d_qkv->values});
    check_derivative(
        &(Derivative){queue_forward, &op, o.sinks, o.out, o.d_out->values, o.d_sinks->values});
}

static void attention_sinks_are_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{2, 1031, 64, 64, 5, true, true}};
    CHECK_CASES(check_sinks, cases, PLACE_ALIGNED);
}

const Test sinks_tests[] = {TEST(MODE_SMALL, attention_sinks_join_each_softmax_of_their_head),
                            TEST(MODE_SMALL, gradients_with_sinks_match_finite_differences),
                            TEST(MODE_LARGE, attention_sinks_are_right_at_model_sizes),
                            {0}};
