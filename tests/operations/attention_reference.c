/* Fused kernels feed their second matmuls with probabilities and score gradients that are rounded
 * to the tensor's type, and may round each query head's share of a key's gradient. The slack allows
 * for those roundings, on top of fp32's. */
#include "tests/operations/attention_reference.h"

Offsets offsets_of(const Operands *o, int64_t row, int64_t head, int64_t t) {
    const AttentionShape *shape = &o->shape;
    int64_t first = row * shape->seq_len, kv_head = head / (shape->heads / shape->kv_heads);
    return (Offsets){.query = row_of(o, Q, first + t) + head * shape->head_size,
                     .key = row_of(o, K, first) + kv_head * shape->head_size,
                     .value = row_of(o, V, first) + kv_head * shape->value_size,
                     .out = ((first + t) * shape->heads + head) * shape->value_size,
                     .log_sum_exp = (row * shape->heads + head) * shape->seq_len + t};
}

/* A value and a bound on its error. */
typedef struct {
    double value, slack;
} Bounded;

static Bounded dot(const double *a, const double *b, int64_t size, double factor) {
    double sum = 0, magnitude = 0;
#pragma omp simd reduction(+ : sum, magnitude)
    for (int64_t i = 0; i < size; i++) {
        sum += a[i] * b[i];
        magnitude += fabs(a[i] * b[i]);
    }
    return (Bounded){sum * factor, sum_slack(size, magnitude * factor)};
}

static void add_scaled(double *sum, double *slack, Bounded factor, const double *x, int64_t size) {
#pragma omp simd
    for (int64_t i = 0; i < size; i++) {
        sum[i] += factor.value * x[i];
        slack[i] += factor.slack * fabs(x[i]);
    }
}

static Bounded score_of(const Operands *o, const Offsets *at, int64_t position) {
    Bounded score = dot(o->in[Q]->values + at->query,
                        o->in[K]->values + at->key + position * o->shape.kv_stride,
                        o->shape.head_size, o->shape.scale);
    if (o->shape.soft_cap > 0) {
        score.value = o->shape.soft_cap * tanh(score.value / o->shape.soft_cap);
        score.slack += exp_error(0) * fabs(score.value);
    }
    return score;
}

/* The derivative of a score with respect to q·k. */
static Bounded slope_of(const AttentionShape *shape, Bounded score) {
    if (shape->soft_cap == 0)
        return (Bounded){shape->scale, 0};
    const double tangent = score.value / shape->soft_cap;
    return (Bounded){shape->scale * (1 - tangent * tangent),
                     shape->scale * 2 * fabs(tangent) * score.slack / shape->soft_cap};
}

int64_t first_seen(const Operands *o, int64_t row, int64_t t) {
    int64_t earlier = (int64_t)o->documents.positions[row * o->shape.seq_len + t];
    return t - (o->shape.window ? min64(earlier, o->shape.window - 1) : earlier);
}

int64_t keys_end(const Operands *o, int64_t row, int64_t t) {
    const int64_t length = o->shape.seq_len;
    int64_t end = t + 1;
    while (o->shape.mask == ATTENTION_BIDIRECTIONAL && end < length &&
           o->documents.positions[row * length + end] > 0)
        end++;
    return end;
}

static double factor_of(const Operands *o, const Offsets *at, int64_t position) {
    return o->factors ? o->factors[at->log_sum_exp * o->shape.seq_len + position] : 1;
}

static double storage_roundoff(const Operands *o) {
    return fmax(early_rounding(o->shape.dtype, 1), F32_ROUNDOFF);
}

void expect_attention_forward(const Operands *o, int64_t row, int64_t head, int64_t t,
                              int64_t statistic) {
    Offsets at = offsets_of(o, row, head, t);
    double max = -INFINITY, sum = 0, score_slack = 0;
    for (int64_t j = first_seen(o, row, t), end = keys_end(o, row, t); j < end; j++) {
        Bounded score = score_of(o, &at, j);
        double new_max = fmax(max, score.value);
        sum = sum * exp(max - new_max) + exp(score.value - new_max);
        max = new_max;
        score_slack = fmax(score_slack, score.slack + exp_error(score.value));
    }
    double log_sum_exp = max + log(sum),
           log_slack = score_slack + sum_slack(keys_end(o, row, t), 1);
    expect(o->log_sum_exp, statistic, log_sum_exp, log_slack);

    double out[ATTENTION_MAX_HEAD_SIZE] = {0}, slack[ATTENTION_MAX_HEAD_SIZE] = {0};
    for (int64_t j = first_seen(o, row, t), end = keys_end(o, row, t); j < end; j++) {
        double p = exp(score_of(o, &at, j).value - log_sum_exp) * factor_of(o, &at, j);
        add_scaled(out, slack, (Bounded){p, p * 2 * (log_slack + storage_roundoff(o))},
                   o->in[V]->values + at.value + j * o->shape.kv_stride, o->shape.value_size);
    }
    for (int64_t i = 0; i < o->shape.value_size; i++)
        expect(o->out, at.out + i, out[i], slack[i]);
}

/* Adds one query's terms to the gradient. With p the probability, dp = d_out·v and
 * delta = d_out·out, the score's gradient is p · (dp − delta). */
static void add_backward(const Operands *o, const Offsets *at, int64_t row, int64_t t,
                         double *const sum[PARTS], double *const slack[PARTS]) {
    const AttentionShape *shape = &o->shape;
    const int64_t size = shape->head_size, value_size = shape->value_size;
    const double *q = o->in[Q]->values, *k = o->in[K]->values, *v = o->in[V]->values;
    const double *d_out = o->d_out->values + at->out;
    double log_sum_exp = o->log_sum_exp->values[at->log_sum_exp];
    double common_error = exp_error(log_sum_exp) + 3 * storage_roundoff(o) +
                          sum_slack(shape->seq_len * shape->heads / shape->kv_heads, 1);
    Bounded delta = dot(d_out, o->out->values + at->out, value_size, 1);
    for (int64_t j = first_seen(o, row, t), end = keys_end(o, row, t); j < end; j++) {
        int64_t key = at->key + j * shape->kv_stride, value = at->value + j * shape->kv_stride;
        Bounded score = score_of(o, at, j),
                dp = dot(d_out, v + value, value_size, factor_of(o, at, j));
        double p = exp(score.value - log_sum_exp), kept = p * factor_of(o, at, j);
        double error = score.slack + exp_error(score.value) + common_error;
        Bounded slope = slope_of(shape, score);
        Bounded d_score = {.value = slope.value * p * (dp.value - delta.value)};
        d_score.slack = error * fabs(d_score.value) + slope.value * p * (dp.slack + delta.slack) +
                        slope.slack * p * fabs(dp.value - delta.value);
        add_scaled(sum[V] + value, slack[V] + value, (Bounded){kept, kept * error}, d_out,
                   value_size);
        add_scaled(sum[K] + key, slack[K] + key, d_score, q + at->query, size);
        add_scaled(sum[Q] + at->query, slack[Q] + at->query, d_score, k + key, size);
    }
}

void expect_attention_backward(const Operands *o) {
    const AttentionShape *shape = &o->shape;
    const int64_t group = shape->heads / shape->kv_heads;
    double *sum[PARTS], *slack[PARTS];
    for (int part = 0; part < PARTS; part++) {
        sum[part] = case_doubles(o->in[part]->count);
        slack[part] = case_doubles(o->in[part]->count);
    }
#pragma omp parallel for if (harness.mode != MODE_SMALL)
    for (int64_t job = 0; job < shape->batch * shape->kv_heads; job++)
        for (int64_t member = 0; member < group; member++)
            for (int64_t t = 0; t < shape->seq_len; t++) {
                int64_t head = job % shape->kv_heads * group + member;
                Offsets at = offsets_of(o, job / shape->kv_heads, head, t);
                add_backward(o, &at, job / shape->kv_heads, t, sum, slack);
            }
    for (int part = 0; part < PARTS; part++)
        for (int64_t token = 0; token < shape->batch * shape->seq_len; token++)
            for (int64_t column = 0; column < columns_of(shape, part); column++) {
                const int64_t i = row_of(o, part, token) + column;
                expect(o->d_in[part], i, sum[part][i], slack[part][i]);
            }
}
