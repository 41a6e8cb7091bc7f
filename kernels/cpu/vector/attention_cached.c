/* Attention against a cache. A task is one head of one new token, which leaves no matmul large
 * enough for tiles. Scores are in base 2. */
#include "kernels/cpu/vector/declarations.h"

enum { KEY_RUN = 128, HEAD_VECTORS = ATTENTION_MAX_HEAD_SIZE / LANES };

/* One query's softmax and output so far, relative to `max`. */
typedef struct {
    Floats query[HEAD_VECTORS], out[HEAD_VECTORS];
    float max, sum;
} Running;

/* Caps the first `count` scores, and leaves the rest of their last vector at −∞. */
static void cap_scores(float *scores, int64_t count, float cap) {
    for (int64_t j = 0; j < count; j += LANES)
        store(scores + j,
              choose(lane_numbers() < (int32_t)(count - j),
                     cap * hyperbolic_tangent(load(scores + j) / cap), splat(-INFINITY)));
}

static void add_keys(const AttentionShape *shape, const void *keys, const void *values,
                     int64_t count, Running *so_far) {
    const DType dtype = shape->dtype;
    const int64_t size = shape->head_size, value_size = shape->value_size;
    const int64_t row = attention_cache_width(shape);
    float weights[KEY_RUN] = {0}, max = so_far->max;
    for (int64_t j = 0; j < round_up(count, LANES); j++) {
        Floats dot = {0};
        for (int64_t d = 0; j < count && d < size; d += LANES)
            dot += so_far->query[d / LANES] * load_some(dtype, keys, j * row + d, size - d);
        weights[j] = j < count ? lane_sum(dot) : -INFINITY;
    }
    if (shape->soft_cap > 0)
        cap_scores(weights, count, shape->soft_cap * LOG2_E);
    for (int64_t j = 0; j < count; j++)
        max = weights[j] > max ? weights[j] : max;
    Floats total = {0};
    for (int64_t j = 0; j < count; j += LANES) {
        store(weights + j, power_of_two(load(weights + j) - max));
        total += load(weights + j);
    }
    const float fade = exp2f(so_far->max - max);
    so_far->max = max;
    so_far->sum = so_far->sum * fade + lane_sum(total);
    for (int64_t d = 0; d < value_size; d += LANES)
        so_far->out[d / LANES] *= fade;
    for (int64_t j = 0; j < count; j++)
        for (int64_t d = 0; d < value_size; d += LANES)
            so_far->out[d / LANES] +=
                weights[j] * load_some(dtype, values, j * row + d, value_size - d);
}

static void attend(const CachedAttention *op, int64_t t, int64_t head) {
    const AttentionShape *shape = &op->shape;
    const DType dtype = shape->dtype;
    const int64_t size = shape->head_size, value_size = shape->value_size;
    const int64_t row = attention_cache_width(shape);
    const int64_t key_head = head / (shape->heads / shape->kv_heads), end = op->first + t + 1;
    const void *query = dtype_at(dtype, op->q, t * shape->q_stride + head * size);
    Running so_far = {.max = -INFINITY};
    for (int64_t d = 0; d < size; d += LANES)
        so_far.query[d / LANES] =
            load_some(dtype, query, d, size - d) * (float)(LOG2_E * shape->scale);
    for (int64_t key = attention_first_key(shape, end - 1); key < end; key += KEY_RUN)
        add_keys(
            shape, dtype_at(dtype, op->cache, key * row + key_head * size),
            dtype_at(dtype, op->cache, key * row + shape->kv_heads * size + key_head * value_size),
            min64(KEY_RUN, end - key), &so_far);
    for (int64_t d = 0; d < value_size; d += LANES)
        store_some(dtype, op->out, (t * shape->heads + head) * value_size + d, value_size - d,
                   so_far.out[d / LANES] / so_far.sum);
    op->log_sum_exp[head * shape->seq_len + t] = so_far.max * LN_2 + logf(so_far.sum);
}

void VARIANT(cached_attention)(const CachedAttention *op) {
    const AttentionShape *shape = &op->shape;
    const DType dtype = shape->dtype;
    const int64_t width = attention_qkv_width(shape), keys = shape->kv_heads * shape->head_size;
    const int64_t values = shape->kv_heads * shape->value_size, size = dtype_size(dtype);
    for (int64_t t = 0; t < shape->seq_len; t++) {
        void *row = dtype_at(dtype, op->cache, (op->first + t) * (keys + values));
        memcpy(row, dtype_at(dtype, op->k, t * shape->kv_stride), (size_t)(keys * size));
        memcpy(dtype_at(dtype, row, keys), dtype_at(dtype, op->v, t * shape->kv_stride),
               (size_t)(values * size));
    }
    if (!op->out)
        return;
#pragma omp parallel for if ((op->first + shape->seq_len) * width > PARALLEL_ELEMENTS)
    for (int64_t task = 0; task < shape->seq_len * shape->heads; task++)
        attend(op, task % shape->seq_len, task / shape->seq_len);
}
