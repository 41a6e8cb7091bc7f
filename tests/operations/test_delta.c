/* The operations of kernels/operations/delta.h, against loops over tokens. */
#include <string.h>

#include "tests/operations/documents.h"

typedef struct {
    DeltaShape shape; /* without its type */
    Lengths lengths;
    double a_log;  /* about which the heads' lie: −5 remembers many chunks, and 5 nothing */
    bool carries;  /* a forward pass goes on from an earlier one */
    bool in_place; /* d_qkv is qkv */
    bool accumulates, frozen;
} Case;

enum { GAP = 5 }; /* between rows */

static DeltaShape prepare(const Case *size, DType dtype) {
    DeltaShape shape = size->shape;
    shape.dtype = dtype;
    require(harness_prepare(&(Workload){
        .dtype = dtype, .delta = shape, .norm_width = 1, .forward_only = size->carries}));
    return shape;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static Gradient gradient_in(const Case *size, const Buffer *buffer) {
    return (Gradient){size->frozen ? NULL : buffer->data, buffer->dtype, size->accumulates};
}

static void expect_gradient(const Case *size, Buffer *buffer, int64_t i, double sum, double slack) {
    double old = size->accumulates ? buffer->values[i] : 0;
    if (!size->frozen)
        expect(buffer, i, old + sum, slack + F32_ROUNDOFF * fabs(old + sum));
}

/* The convolution ------------------------------------------------------------------------------ */

static void check_convolution(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const DeltaShape shape = prepare(size, dtype);
    const int64_t tokens = shape.batch * shape.seq_len, channels = delta_channels(&shape);
    const int64_t taps = shape.taps, stride = channels + GAP;
    CaseDocuments documents = case_documents(shape.batch, shape.seq_len, size->lengths);
    Buffer *x = buffer_matrix("x", dtype, tokens, channels, stride, 1);
    Buffer *before = buffer_matrix("before", dtype, taps, channels, stride, 1);
    Buffer *weight = buffer_random("weight", dtype, channels * taps, 1, 2);
    Buffer *out = buffer_new("out", dtype, tokens * channels, 1);
    Buffer *d_out = buffer_random("d_out", dtype, tokens * channels, 1, 1);
    Buffer *d_x = buffer_new("d_x", dtype, tokens * stride, 1);
    Buffer *d_weight =
        buffer_random("d_weight", size->accumulates ? DTYPE_F32 : dtype, channels * taps, 1, 1);
    const Convolution op = {shape,
                            stride,
                            x->data,
                            weight->data,
                            size->carries ? before->data : NULL,
                            out->data,
                            d_out->data,
                            d_x->data,
                            gradient_in(size, d_weight),
                            documents.device};

    /* Each element's sum, and then its slack. */
    double *d_xs = case_doubles(2 * tokens * channels), *d_ws = case_doubles(2 * channels * taps);
    for (int64_t i = 0; i < tokens * channels; i++) {
        const int64_t t = i / channels, c = i % channels;
        const int64_t reach =
            size->carries ? taps : min64(taps, (int64_t)documents.positions[t] + 1);
        double sum = 0, magnitude = 0;
        for (int64_t back = 0; back < reach; back++) {
            double term = weight->values[(c + 1) * taps - 1 - back] *
                          (back <= t ? x->values[(t - back) * stride + c]
                                     : before->values[(taps - 1 + t - back) * stride + c]);
            sum += term;
            magnitude += fabs(term);
        }
        const double s = sigmoid(sum), d_sum = d_out->values[i] * s * (1 + sum * (1 - s));
        expect(out, i, sum * s, 2 * sum_slack(taps, magnitude) + exp_error(sum) * fabs(sum * s));
        /* The sum's gradient is rounded into d_out. */
        const double error =
            (sum_slack(taps, magnitude) + 2 * exp_error(sum)) * fabs(d_out->values[i]) +
            early_rounding(dtype, d_sum);
        for (int64_t back = 0; back < reach && !size->carries; back++) {
            const int64_t w = (c + 1) * taps - 1 - back, row = i - back * channels;
            const double input = x->values[(t - back) * stride + c];
            d_xs[2 * row] += d_sum * weight->values[w];
            d_xs[2 * row + 1] += (error + sum_slack(taps, fabs(d_sum))) * fabs(weight->values[w]);
            d_ws[2 * w] += d_sum * input;
            d_ws[2 * w + 1] += (error + sum_slack(tokens, fabs(d_sum))) * fabs(input);
        }
    }
    run(queue_convolution_forward, &op);
    if (size->carries)
        return;
    for (int64_t i = 0; i < tokens * channels; i++)
        expect(d_x, i / channels * stride + i % channels, d_xs[2 * i], d_xs[2 * i + 1]);
    for (int64_t i = 0; i < channels * taps; i++)
        expect_gradient(size, d_weight, i, d_ws[2 * i], d_ws[2 * i + 1]);
    expect_anything(d_out, 0, d_out->count);
    run(queue_convolution_backward, &op);
}

static void convolution_is_right_and_stays_within_documents(void **state) {
    (void)state;
    static const Case cases[] = {
        {{0, 2, 150, 1, 2, 12, 21, 4}, .lengths = {1, 9}, .accumulates = true},
        {{0, 1, 1, 1, 1, 1, 1, 1}, .lengths = {0, 0}},
        {{0, 3, 5, 2, 2, 8, 16, 8}, .lengths = {0, 0}},
        {{0, 2, 20, 1, 3, 5, 3, 5}, .lengths = {1, 1}, .frozen = true},
        {{0, 1, 2, 1, 1, 7, 9, 4}, .carries = true},
        {{0, 1, 19, 1, 1, 8, 8, 3}, .carries = true}};
    CHECK_CASES(check_convolution, cases, PLACE_BOTH);
}

/* The rule ------------------------------------------------------------------------------------- */

typedef struct {
    DeltaShape shape;
    int64_t gate_stride;
    const double *positions;
    Buffer *qkv, *a, *b, *a_log, *dt_bias, *state, *d_out;
    /* The reference's results, all dense. */
    double *out, *last_state, *d_qkv, *d_a, *d_b;
    double *d_a_log, *d_dt_bias; /* each token's part */
} Rule;

/* One token of one value head. */
typedef struct {
    int64_t q_at, k_at, v_at, out_at, gate_at;
    double q[DELTA_MAX_HEAD_SIZE], k[DELTA_MAX_HEAD_SIZE], q_factor, k_factor;
    double log_alpha, slope, alpha, beta;
    double error[DELTA_MAX_HEAD_SIZE]; /* v − Sᵀk */
} Step;

static double to_length(const double *x, int64_t size, double length, double *scaled) {
    double squares = 1e-6;
    for (int64_t i = 0; i < size; i++)
        squares += x[i] * x[i];
    for (int64_t i = 0; i < size; i++)
        scaled[i] = x[i] * length / sqrt(squares);
    return length / sqrt(squares);
}

static Step step_of(const Rule *r, int64_t t, int64_t head, const double *state) {
    const DeltaShape *shape = &r->shape;
    const int64_t keys = shape->key_heads * shape->key_size, row = t * delta_channels(shape);
    Step s = {.q_at = row + head / (shape->value_heads / shape->key_heads) * shape->key_size,
              .v_at = row + 2 * keys + head * shape->value_size,
              .gate_at = t * shape->value_heads + head};
    s.k_at = s.q_at + keys;
    s.out_at = s.gate_at * shape->value_size;
    const double *qkv = r->qkv->values;
    s.q_factor = to_length(qkv + s.q_at, shape->key_size, 1 / sqrt((double)shape->key_size), s.q);
    s.k_factor = to_length(qkv + s.k_at, shape->key_size, 1, s.k);
    double x = r->a->values[t * r->gate_stride + head] + r->dt_bias->values[head];
    s.log_alpha = -exp(r->a_log->values[head]) * log1p(exp(x));
    s.slope = -exp(r->a_log->values[head]) * sigmoid(x);
    s.alpha = r->positions[t] == 0 && !r->state ? 0 : exp(s.log_alpha);
    s.beta = sigmoid(r->b->values[t * r->gate_stride + head]);
    for (int64_t j = 0; j < shape->value_size; j++) {
        s.error[j] = qkv[s.v_at + j];
        for (int64_t i = 0; i < shape->key_size; i++)
            s.error[j] -= s.alpha * state[i * shape->value_size + j] * s.k[i];
    }
    return s;
}

static void add_through_length(const double *scaled, const double *d, int64_t size, double length,
                               double factor, double *d_x) {
    double along = 0;
    for (int64_t i = 0; i < size; i++)
        along += scaled[i] * d[i] / (length * length);
    for (int64_t i = 0; i < size; i++)
        d_x[i] += factor * (d[i] - along * scaled[i]);
}

/* `state` is the one before the token, and the one after it follows. */
static void step_back(const Rule *r, const Step *s, const double *state, double *d_state) {
    const int64_t keys = r->shape.key_size, values = r->shape.value_size;
    double d_q[DELTA_MAX_HEAD_SIZE] = {0}, d_k[DELTA_MAX_HEAD_SIZE] = {0}, d_log_alpha = 0;
    for (int64_t j = 0; j < values; j++) {
        double d_out = r->d_out->values[s->out_at + j], d_update = 0;
        for (int64_t i = 0, at = j; i < keys; i++, at += values) {
            d_q[i] += state[keys * values + at] * d_out;
            d_state[at] += s->q[i] * d_out;
            d_update += d_state[at] * s->k[i];
        }
        r->d_b[s->gate_at] += d_update * s->error[j] * s->beta * (1 - s->beta);
        r->d_qkv[s->v_at + j] = s->beta * d_update;
        for (int64_t i = 0, at = j; i < keys; i++, at += values) {
            d_k[i] += s->beta * (d_state[at] * s->error[j] - d_update * s->alpha * state[at]);
            d_state[at] = s->alpha * (d_state[at] - s->beta * d_update * s->k[i]);
            d_log_alpha += d_state[at] * state[at];
        }
    }
    r->d_a[s->gate_at] = r->d_dt_bias[s->gate_at] = d_log_alpha * s->slope;
    r->d_a_log[s->gate_at] = d_log_alpha * s->log_alpha;
    add_through_length(s->q, d_q, keys, 1 / sqrt((double)keys), s->q_factor, r->d_qkv + s->q_at);
    add_through_length(s->k, d_k, keys, 1, s->k_factor, r->d_qkv + s->k_at);
}

static void follow_tokens(Rule *r) {
    const DeltaShape *shape = &r->shape;
    const int64_t length = shape->seq_len, gates = shape->batch * length * shape->value_heads;
    const int64_t size = shape->key_size * shape->value_size;
    r->out = case_doubles(gates * shape->value_size);
    r->last_state = case_doubles(shape->value_heads * size);
    r->d_qkv = case_doubles(r->qkv->count);
    r->d_a = case_doubles(4 * gates);
    r->d_b = r->d_a + gates, r->d_a_log = r->d_b + gates, r->d_dt_bias = r->d_a_log + gates;
    double *d_state = case_doubles((length + 2) * size), *states = d_state + size;
    for (int64_t task = 0; task < shape->batch * shape->value_heads; task++) {
        const int64_t head = task % shape->value_heads, first = task / shape->value_heads * length;
        if (r->state)
            memcpy(states, r->state->values + head * size, (size_t)size * sizeof *states);
        for (int64_t t = 0; t < length; t++) {
            const Step s = step_of(r, first + t, head, states + t * size);
            for (int64_t at = 0; at < size; at++) {
                const int64_t i = at / shape->value_size, j = at % shape->value_size;
                double next = s.alpha * states[t * size + at] + s.beta * s.k[i] * s.error[j];
                states[(t + 1) * size + at] = r->last_state[head * size + at] = next;
                r->out[s.out_at + j] += next * s.q[i];
            }
        }
        memset(d_state, 0, (size_t)size * sizeof *d_state);
        for (int64_t t = length - 1; t >= 0; t--) {
            const Step s = step_of(r, first + t, head, states + t * size);
            step_back(r, &s, states + t * size, d_state);
        }
    }
}

/* A result has been through a few matmuls, each with sums a chunk or a head deep, and in 16 bits
 * with rounded operands. So its error goes by the largest result of its kind, not by itself. */
static double slack_among(DType dtype, const double *exact, int64_t rows, int64_t columns,
                          int64_t stride) {
    double largest = 1e-6; /* decays far below this may count as 0 */
    for (int64_t i = 0; i < rows * columns; i++)
        largest = fmax(largest, fabs(exact[i / columns * stride + i % columns]));
    return dtype != DTYPE_F32 ? 4 * early_rounding(dtype, largest)
                              : 2 * sum_slack(DELTA_CHUNK, largest);
}

/* Of the buffer's columns from `first` to below `end`, where `exact` has rows of `width`. */
static void expect_columns(DType dtype, Buffer *buffer, int64_t stride, const double *exact,
                           int64_t rows, int64_t width, int64_t first, int64_t end) {
    const double slack = slack_among(dtype, exact + first, rows, end - first, width);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = first; column < end; column++)
            expect(buffer, row * stride + column, exact[row * width + column], slack);
}

/* Tokens share the decays that span them, and so their errors, which do not average out. */
static void expect_head_sums(const Case *size, DType dtype, Buffer *buffer, const double *parts) {
    const int64_t tokens = size->shape.batch * size->shape.seq_len, heads = size->shape.value_heads;
    for (int64_t head = 0; head < heads; head++) {
        double sum = 0, magnitude = 0;
        for (int64_t t = 0; t < tokens; t++) {
            sum += parts[t * heads + head];
            magnitude += fabs(parts[t * heads + head]);
        }
        expect_gradient(size, buffer, head, sum, slack_among(dtype, &magnitude, 1, 1, 1));
    }
}

static Rule make_rule(const Case *size, DType dtype, DeltaRule *op) {
    const DeltaShape shape = prepare(size, dtype);
    const int64_t tokens = shape.batch * shape.seq_len, heads = shape.value_heads;
    CaseDocuments documents = case_documents(shape.batch, shape.seq_len, size->lengths);
    Rule r = {.shape = shape, .gate_stride = heads + GAP, .positions = documents.positions};
    r.qkv = buffer_random("qkv", dtype, tokens * delta_channels(&shape), 1, 2);
    r.a = buffer_matrix("a", dtype, tokens, heads, r.gate_stride, 1);
    r.b = buffer_matrix("b", dtype, tokens, heads, r.gate_stride, 1);
    r.a_log = buffer_random("a_log", dtype, heads, 1, 1);
    r.dt_bias = buffer_random("dt_bias", dtype, heads, 1, 1);
    r.d_out = buffer_random("d_out", dtype, tokens * heads * shape.value_size, 1, 1);
    if (size->carries)
        r.state =
            buffer_random("state", DTYPE_F32, heads * shape.key_size * shape.value_size, 1, 1);
    for (int64_t head = 0; head < heads; head++)
        buffer_set(r.a_log, head, r.a_log->values[head] + size->a_log);
    /* With strong decay, only these tokens keep anything. */
    for (int64_t t = 0; size->a_log > 0 && t < tokens; t++)
        buffer_set(r.a, t * r.gate_stride, t % 7 ? -8 : 200);
    *op = (DeltaRule){.shape = shape,
                      .gate_stride = r.gate_stride,
                      .qkv = r.qkv->data,
                      .a = r.a->data,
                      .b = r.b->data,
                      .a_log = r.a_log->data,
                      .dt_bias = r.dt_bias->data,
                      .state = r.state ? r.state->data : NULL,
                      .d_out = r.d_out->data,
                      .documents = documents.device};
    follow_tokens(&r);
    return r;
}

static void check_rule(const void *parameters, DType dtype) {
    const Case *size = parameters;
    DeltaRule op;
    const Rule r = make_rule(size, dtype, &op);
    const int64_t tokens = op.shape.batch * op.shape.seq_len, heads = op.shape.value_heads;
    const int64_t channels = delta_channels(&op.shape), count = r.d_out->count;
    Buffer *out = buffer_new("out", dtype, count, 1);
    op.out = out->data;
    expect_columns(dtype, out, 0, r.out, 1, count, 0, count);
    if (r.state)
        expect_columns(dtype, r.state, 0, r.last_state, 1, r.state->count, 0, r.state->count);
    run(queue_delta_rule_forward, &op);
    if (r.state)
        return;

    const DType sums = size->accumulates ? DTYPE_F32 : dtype;
    Buffer *d_qkv = size->in_place ? r.qkv : buffer_new("d_qkv", dtype, r.qkv->count, 1);
    Buffer *d_a = buffer_new("d_a", dtype, tokens * r.gate_stride, 1);
    Buffer *d_b = buffer_new("d_b", dtype, tokens * r.gate_stride, 1);
    Buffer *d_a_log = buffer_random("d_a_log", sums, heads, 1, 1);
    Buffer *d_dt_bias = buffer_random("d_dt_bias", sums, heads, 1, 1);
    op.d_qkv = d_qkv->data, op.d_a = d_a->data, op.d_b = d_b->data;
    op.d_a_log = gradient_in(size, d_a_log), op.d_dt_bias = gradient_in(size, d_dt_bias);
    const int64_t keys = op.shape.key_heads * op.shape.key_size;
    for (int64_t first = 0; first <= 2 * keys; first += keys)
        expect_columns(dtype, d_qkv, channels, r.d_qkv, tokens, channels, first,
                       first < 2 * keys ? first + keys : channels);
    expect_columns(dtype, d_a, r.gate_stride, r.d_a, tokens, heads, 0, heads);
    expect_columns(dtype, d_b, r.gate_stride, r.d_b, tokens, heads, 0, heads);
    expect_head_sums(size, dtype, d_a_log, r.d_a_log);
    expect_head_sums(size, dtype, d_dt_bias, r.d_dt_bias);
    run(queue_delta_rule_backward, &op);
}

static void delta_rule_equals_a_loop_over_tokens(void **state) {
    (void)state;
    static const Case cases[] = {
        {{0, 2, 71, 2, 4, 12, 21, 4}, .lengths = {1, 80}, .a_log = -4, .in_place = true},
        {{0, 1, 200, 1, 1, 16, 16, 4}, .a_log = -5, .accumulates = true},
        {{0, 1, 67, 1, 3, 9, 4, 4}, .lengths = {1, 2}, .a_log = -1, .frozen = true},
        {{0, 1, 129, 1, 1, 8, 8, 4}, .lengths = {64, 64}, .a_log = -3},
        {{0, 1, 130, 1, 2, 8, 8, 4}, .a_log = 5},
        {{0, 1, 1, 1, 2, 70, 5, 4}, .a_log = -2, .carries = true},
        {{0, 1, 70, 2, 2, 6, 66, 4}, .a_log = -4, .carries = true}};
    CHECK_CASES(check_rule, cases, PLACE_ALIGNED);
    static const Case whole_packs[] = {{{0, 1, 9, 1, 1, 16, 16, 4}, .a_log = -2}};
    CHECK_CASES(check_rule, whole_packs, PLACE_BOTH);
    static const Case wide[] = {{{0, 1, 70, 1, 2, 128, 128, 4}, .a_log = -4},
                                {{0, 1, 66, 1, 1, 256, 130, 4}, .a_log = -4, .in_place = true}};
    CHECK_CASES(check_rule, wide, PLACE_ALIGNED);
}

/* This also vouches for the reference's own backward pass. */
static void delta_rule_gradients_match_finite_differences(void **state) {
    (void)state;
    DeltaRule op;
    const Rule r = make_rule(&(Case){{0, 1, 4, 1, 1, 3, 2, 4}, .a_log = -1}, DTYPE_F32, &op);
    Buffer *out = buffer_new("out", DTYPE_F32, r.d_out->count, 1);
    op.out = out->data;
    check_derivative(
        &(Derivative){queue_delta_rule_forward, &op, r.qkv, out, r.d_out->values, r.d_qkv});
    double d_a_log = r.d_a_log[0] + r.d_a_log[1] + r.d_a_log[2] + r.d_a_log[3];
    check_derivative(
        &(Derivative){queue_delta_rule_forward, &op, r.a_log, out, r.d_out->values, &d_a_log});
}

static void delta_rule_and_convolution_are_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {
        {{0, 1, 1024, 4, 12, 128, 128, 4}, .lengths = {100, 900}, .a_log = -3, .in_place = true}};
    CHECK_CASES(check_rule, cases, PLACE_ALIGNED);
    CHECK_CASES(check_convolution, cases, PLACE_ALIGNED);
}

/* The gate ------------------------------------------------------------------------------------- */

static void check_gate(const void *parameters, DType dtype) {
    OutputGate op = *(const OutputGate *)parameters;
    const int64_t count = op.tokens * op.width, repeats = huge_repeats(count);
    Buffer *x = buffer_random("x", dtype, count, repeats, 2);
    Buffer *gate = buffer_random("gate", dtype, op.tokens * op.gate_stride, repeats, 12);
    Buffer *out = buffer_new("out", dtype, count, repeats);
    Buffer *d_x = buffer_random("d_x", dtype, count, repeats, 1);
    Buffer *d_gate = buffer_new("d_gate", dtype, op.tokens * op.gate_stride, repeats);
    op = (OutputGate){dtype,   op.tokens * repeats, op.width,  op.gate_stride, op.silu,
                      x->data, gate->data,          out->data, d_x->data,      d_gate->data};
    for (int backward = 0; backward < 2; backward++) {
        for (int64_t i = 0; i < count; i++) {
            const int64_t at = i / op.width * op.gate_stride + i % op.width;
            const double g = gate->values[at], s = sigmoid(g), factor = op.silu ? g * s : s;
            const double error = exp_error(g), d_out = d_x->values[i], value = x->values[i];
            if (!backward) {
                expect(out, i, value * factor, error * fabs(value * factor));
                continue;
            }
            expect(d_x, i, d_out * factor, error * fabs(d_out * factor));
            expect(d_gate, at, d_out * value * s * (op.silu ? 1 + g * (1 - s) : 1 - s),
                   error * fabs(d_out * value * s) * (1 + fabs(g)));
        }
        run(backward ? queue_output_gate_backward : queue_output_gate_forward, &op);
    }
}

static void output_gate_is_right_with_sigmoid_and_silu(void **state) {
    (void)state;
    static const OutputGate cases[] = {{.tokens = 7, .width = 43, .gate_stride = 50, .silu = true},
                                       {.tokens = 300, .width = 64, .gate_stride = 128},
                                       {.tokens = 1, .width = 1, .gate_stride = 1}};
    CHECK_CASES(check_gate, cases, PLACE_BOTH);
}

const Test delta_tests[] = {TEST(MODE_SMALL, convolution_is_right_and_stays_within_documents),
                            TEST(MODE_SMALL, delta_rule_equals_a_loop_over_tokens),
                            TEST(MODE_SMALL, delta_rule_gradients_match_finite_differences),
                            TEST(MODE_SMALL, output_gate_is_right_with_sigmoid_and_silu),
                            TEST(MODE_LARGE, delta_rule_and_convolution_are_right_at_model_sizes),
                            {0}};
