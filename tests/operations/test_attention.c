/* Fused kernels feed their second products with probabilities and score gradients that are rounded
 * to the tensor's type, and may round each query head's share of a key's gradient. The slack allows
 * for those roundings, on top of fp32's. */
#include <stdio.h>

#include "tests/operations/documents.h"

typedef struct {
    int64_t batch, seq_len, heads, kv_heads, head_size;
    double scale;        /* of q, k and v; scores have a deviation of scale² / 3 */
    int64_t spare_batch; /* by which the prepared workload is larger */
    int64_t spare_positions;
    int64_t window;
    double dropout;
} Case;

typedef struct {
    Case size;
    Lengths lengths;
} PackedCase;

typedef struct {
    Buffer *qkv, *out, *log_sum_exp, *d_out, *d_qkv;
    AttentionShape shape; /* of one repeat */
    Attention op;
    double *factors; /* of dropout, if any: [batch, heads, seq_len, seq_len] */
    CaseDocuments documents;
} Operands;

/* Where one query's vectors lie; the keys and values are those of position 0. */
typedef struct {
    int64_t query, key, value, out, log_sum_exp, width;
} Offsets;

static Offsets offsets_of(const AttentionShape *shape, int64_t row, int64_t head, int64_t t) {
    int64_t width = attention_qkv_width(shape), first = row * shape->seq_len;
    int64_t kv_head = head / (shape->heads / shape->kv_heads);
    int64_t key = first * width + (shape->heads + kv_head) * shape->head_size;
    return (Offsets){.query = (first + t) * width + head * shape->head_size,
                     .key = key,
                     .value = key + shape->kv_heads * shape->head_size,
                     .out = ((first + t) * shape->heads + head) * shape->head_size,
                     .log_sum_exp = (row * shape->heads + head) * shape->seq_len + t,
                     .width = width};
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
    const double *qkv = o->qkv->values;
    int64_t size = o->shape.head_size;
    return dot(qkv + at->query, qkv + at->key + position * at->width, size, 1 / sqrt((double)size));
}

static int64_t first_seen(const Operands *o, int64_t row, int64_t t) {
    int64_t earlier = (int64_t)o->documents.positions[row * o->shape.seq_len + t];
    return t - (o->shape.window ? min64(earlier, o->shape.window - 1) : earlier);
}

static double factor_of(const Operands *o, const Offsets *at, int64_t position) {
    return o->factors ? o->factors[at->log_sum_exp * o->shape.seq_len + position] : 1;
}

static double storage_roundoff(const Operands *o) {
    return o->shape.dtype == DTYPE_BF16 ? BF16_ROUNDOFF : F32_ROUNDOFF;
}

static void expect_forward(const Operands *o, int64_t row, int64_t head, int64_t t) {
    Offsets at = offsets_of(&o->shape, row, head, t);
    double max = -INFINITY, sum = 0, score_slack = 0;
    for (int64_t j = first_seen(o, row, t); j <= t; j++) {
        Bounded score = score_of(o, &at, j);
        double new_max = fmax(max, score.value);
        sum = sum * exp(max - new_max) + exp(score.value - new_max);
        max = new_max;
        score_slack = fmax(score_slack, score.slack + exp_error(score.value));
    }
    double log_sum_exp = max + log(sum), log_slack = score_slack + sum_slack(t + 1, 1);
    expect(o->log_sum_exp, at.log_sum_exp, log_sum_exp, log_slack);

    double out[ATTENTION_MAX_HEAD_SIZE] = {0}, slack[ATTENTION_MAX_HEAD_SIZE] = {0};
    for (int64_t j = first_seen(o, row, t); j <= t; j++) {
        double p = exp(score_of(o, &at, j).value - log_sum_exp) * factor_of(o, &at, j);
        add_scaled(out, slack, (Bounded){p, p * 2 * (log_slack + storage_roundoff(o))},
                   o->qkv->values + at.value + j * at.width, o->shape.head_size);
    }
    for (int64_t i = 0; i < o->shape.head_size; i++)
        expect(o->out, at.out + i, out[i], slack[i]);
}

/* Adds one query's terms to the gradient. With p the probability, dp = d_out·v and
 * delta = d_out·out, the score's gradient is p · (dp − delta). */
static void add_backward(const Operands *o, const Offsets *at, int64_t row, int64_t t, double *sum,
                         double *slack) {
    const AttentionShape *shape = &o->shape;
    const int64_t size = shape->head_size;
    const double *qkv = o->qkv->values, *d_out = o->d_out->values + at->out;
    double log_sum_exp = o->log_sum_exp->values[at->log_sum_exp], scale = 1 / sqrt((double)size);
    double common_error = exp_error(log_sum_exp) + 3 * storage_roundoff(o) +
                          sum_slack(shape->seq_len * shape->heads / shape->kv_heads, 1);
    Bounded delta = dot(d_out, o->out->values + at->out, size, 1);
    for (int64_t j = first_seen(o, row, t); j <= t; j++) {
        int64_t key = at->key + j * at->width, value = at->value + j * at->width;
        Bounded score = score_of(o, at, j), dp = dot(d_out, qkv + value, size, factor_of(o, at, j));
        double p = exp(score.value - log_sum_exp), kept = p * factor_of(o, at, j);
        double error = score.slack + exp_error(score.value) + common_error;
        Bounded d_score = {.value = scale * p * (dp.value - delta.value)};
        d_score.slack = error * fabs(d_score.value) + scale * p * (dp.slack + delta.slack);
        add_scaled(sum + value, slack + value, (Bounded){kept, kept * error}, d_out, size);
        add_scaled(sum + key, slack + key, d_score, qkv + at->query, size);
        add_scaled(sum + at->query, slack + at->query, d_score, qkv + key, size);
    }
}

static void expect_backward(const Operands *o) {
    const AttentionShape *shape = &o->shape;
    const int64_t group = shape->heads / shape->kv_heads;
    double *sum = case_doubles(o->qkv->count), *slack = case_doubles(o->qkv->count);
#pragma omp parallel for if (harness.mode != MODE_SMALL)
    for (int64_t job = 0; job < shape->batch * shape->kv_heads; job++)
        for (int64_t member = 0; member < group; member++)
            for (int64_t t = 0; t < shape->seq_len; t++) {
                int64_t head = job % shape->kv_heads * group + member;
                Offsets at = offsets_of(shape, job / shape->kv_heads, head, t);
                add_backward(o, &at, job / shape->kv_heads, t, sum, slack);
            }
    for (int64_t i = 0; i < o->qkv->count; i++)
        expect(o->d_qkv, i, sum[i], slack[i]);
}

/* The refusals that docs/gpu.md lists. Any other fails the case. */
static bool is_beyond_cudnn(const AttentionShape *shape) {
    return shape->dtype == DTYPE_F32 || shape->head_size % 8 != 0 || shape->seq_len % 4 != 0 ||
           (shape->head_size > 128 && strstr(error_message(), "hidden_dim")) ||
           (shape->dropout > 0 && strstr(error_message(), "Deterministic algorithm"));
}

static void skip_if_only_cudnn_will_do(void) {
    if (harness.settings.attention == ATTENTION_CUDNN)
        skip();
}

/* Returns false for a shape that is outside cuDNN's limits when only cuDNN will do. */
static bool prepare(const Case *size, const AttentionShape *shape) {
    Workload workload = {.attention = *shape, .norm_width = 1};
    workload.attention.batch += size->spare_batch;
    workload.attention.seq_len += size->spare_positions;
    Status status = harness_prepare(&workload);
    if (status == ERROR_INPUT && harness.settings.attention == ATTENTION_CUDNN &&
        is_beyond_cudnn(shape)) {
        harness.cases_left_out++;
        return false;
    }
    require(status);
    harness.cases_taken++;
    DeviceInfo info;
    harness.backend->describe(harness.device, &info);
    harness.bits_may_vary =
        !harness.settings.deterministic && strncmp(info.attention, "cuDNN", 5) == 0;
    if (harness.mode != MODE_SMALL)
        print_message("%s%s\n", harness.label, info.attention);
    return true;
}

static AttentionShape shape_of(const Case *size, DType dtype, bool has_documents) {
    return (AttentionShape){dtype,        size->batch,          size->seq_len,
                            size->heads,  size->kv_heads,       size->head_size,
                            size->window, (float)size->dropout, has_documents};
}

static Operands make_operands(const Case *size, DType dtype, Lengths lengths) {
    Operands o = {.shape = shape_of(size, dtype, lengths.longest > 0)};
    int64_t tokens = size->batch * size->seq_len,
            out_count = tokens * size->heads * size->head_size;
    int64_t qkv_count = tokens * attention_qkv_width(&o.shape), repeats = huge_repeats(qkv_count);
    o.qkv = buffer_random("qkv", dtype, qkv_count, repeats, size->scale);
    o.out = buffer_new("out", dtype, out_count, repeats);
    o.log_sum_exp = buffer_new("log_sum_exp", DTYPE_F32, tokens * size->heads, repeats);
    o.d_out = buffer_random("d_out", dtype, out_count, repeats, 1);
    o.d_qkv = buffer_new("d_qkv", dtype, qkv_count, repeats);
    o.documents = case_documents(size->batch, size->seq_len, lengths);
    o.op = (Attention){o.shape,       o.qkv->data,   o.out->data,   o.log_sum_exp->data,
                       o.d_out->data, o.d_qkv->data, {77, 5, 3, 2}, o.documents.device};
    o.op.shape.batch *= repeats;
    return o;
}

/* cuDNN's masks show in the output where the values are rows of the identity. */
static void observe_masks(const Operands *o, double rate) {
    const AttentionShape *shape = &o->shape;
    const int64_t length = shape->seq_len, size = shape->head_size, count = o->qkv->count;
    double *original = memcpy(case_doubles(count), o->qkv->values, sizeof(double) * (size_t)count);
    const int64_t width = attention_qkv_width(shape), rows = o->log_sum_exp->count;
    for (int64_t first = 0; first < length; first += size) {
        for (int64_t i = 0; i < count; i++)
            buffer_set(o->qkv, i,
                       i % width >= width - shape->kv_heads * size &&
                           i / width % length == first + i % size);
        buffers_upload();
        queue_attention_forward(&o->op);
        buffer_download(o->out);
        for (int64_t row = 0; row < rows; row++) {
            Offsets at = offsets_of(shape, row / length / shape->heads, row / length % shape->heads,
                                    row % length);
            for (int64_t j = first; j < min64(first + size, length); j++)
                o->factors[row * length + j] =
                    (o->out->values[at.out + j - first] != 0) / (1 - rate);
        }
    }
    for (int64_t i = 0; i < count; i++)
        buffer_set(o->qkv, i, original[i]);
}

/* Also requires the right rate, and that the last head's masks are not the first one's. */
static void find_masks(Operands *o) {
    const AttentionShape *shape = &o->shape;
    const int64_t length = shape->seq_len, square = length * length,
                  count = o->log_sum_exp->count * length;
    o->factors = case_doubles(count);
    for (int64_t i = 0; i < count; i++) {
        uint64_t key =
            mask_head_key(&o->op.place, i / square / shape->heads, i / square % shape->heads);
        o->factors[i] = mask_factor(mask_rate(shape->dropout),
                                    mask_row_key(key, i / length % length), i % length);
    }
    DeviceInfo info;
    harness.backend->describe(harness.device, &info);
    const bool is_cudnn = strncmp(info.attention, "cuDNN", 5) == 0;
    const double rate = is_cudnn ? info.attention_dropout : shape->dropout;
    if (is_cudnn)
        observe_masks(o, rate);
    double seen = 0, dropped = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t t = i / length % length, j = i % length;
        bool visible = first_seen(o, i / square / shape->heads, t) <= j && j <= t;
        seen += visible;
        dropped += visible && o->factors[i] == 0;
    }
    if (fabs(dropped - seen * rate) > 5 * sqrt(seen * rate * (1 - rate)))
        case_fail("%g of %g probabilities were dropped", dropped, seen);
    assert_memory_not_equal(o->factors, o->factors + count - square,
                            sizeof(double) * (size_t)square);
}

static void check_packed(const void *parameters, DType dtype) {
    const PackedCase *packed = parameters;
    const Case *size = &packed->size;
    Operands o = make_operands(size, dtype, packed->lengths);
    if (!prepare(size, &o.op.shape))
        return;
    if (size->dropout > 0)
        find_masks(&o);
#pragma omp parallel for if (harness.mode != MODE_SMALL)
    for (int64_t job = 0; job < size->batch * size->heads; job++)
        for (int64_t t = 0; t < size->seq_len; t++)
            expect_forward(&o, job / size->heads, job % size->heads, t);
    Attention forward = o.op;
    forward.d_out = forward.d_qkv = NULL;
    run(queue_attention_forward, &forward);
    expect_backward(&o);
    run(queue_attention_backward, &o.op);
}

static void check_attention(const void *parameters, DType dtype) {
    check_packed(&(PackedCase){.size = *(const Case *)parameters}, dtype);
}

static void attention_is_right_for_any_head_size_and_length(void **state) {
    (void)state;
    static const Case cases[] = {
        {1, 1, 1, 1, 2, 2, 0, 0, 0, 0},    {2, 5, 3, 3, 2, 2, 0, 0, 0, 0},
        {3, 19, 6, 2, 6, 2, 0, 0, 0, 0},   {2, 67, 4, 1, 24, 2, 0, 0, 0, 0},
        {2, 64, 4, 2, 32, 2, 0, 0, 0, 0},  {1, 131, 2, 1, 64, 2, 0, 0, 0, 0},
        {1, 45, 2, 2, 80, 2, 0, 0, 0, 0},  {1, 70, 3, 1, 128, 2, 0, 0, 0, 0},
        {1, 21, 1, 1, 130, 2, 0, 0, 0, 0}, {1, 37, 2, 1, 256, 2, 0, 0, 0, 0},
    };
    CHECK_CASES(check_attention, cases, PLACE_BOTH);
    static const Case many_tiles[] = {{1, 531, 2, 1, 16, 2, 0, 0, 0, 0}};
    CHECK_CASES(check_attention, many_tiles, PLACE_ALIGNED);
    static const Case whole_vectors[] = {{1, 16, 2, 1, 32, 2, 0, 0, 0, 0}};
    CHECK_CASES(check_attention, whole_vectors, PLACE_EACH);
}

static void attention_survives_scores_that_would_overflow(void **state) {
    (void)state;
    static const Case cases[] = {{1, 75, 2, 1, 16, 12, 0, 0, 0, 0},
                                 {1, 140, 2, 1, 16, 12, 0, 0, 0, 0}};
    CHECK_CASES(check_attention, cases, PLACE_ALIGNED);
}

static void attention_takes_less_than_the_workload(void **state) {
    (void)state;
    static const Case cases[] = {{1, 32, 4, 2, 16, 2, 2, 0, 0, 0},
                                 {2, 9, 4, 2, 16, 2, 0, 119, 0, 0}};
    CHECK_CASES(check_attention, cases, PLACE_ALIGNED);
}

static void attention_sees_only_its_window(void **state) {
    (void)state;
    static const Case cases[] = {
        {2, 9, 2, 1, 6, 2, 0, 0, 1, 0},     {1, 300, 1, 1, 8, 2, 0, 0, 5, 0},
        {1, 100, 2, 1, 8, 12, 0, 0, 33, 0}, {1, 268, 1, 1, 8, 2, 0, 0, 130, 0},
        {1, 52, 1, 1, 136, 2, 0, 0, 16, 0}, {1, 12, 1, 1, 8, 2, 0, 0, 12, 0}};
    CHECK_CASES(check_attention, cases, PLACE_ALIGNED);
}

static void attention_drops_the_same_probabilities_in_both_passes(void **state) {
    (void)state;
    static const Case cases[] = {{3, 19, 4, 2, 6, 2, 0, 0, 0, 0.5},
                                 {1, 140, 2, 1, 32, 2, 0, 0, 0, 0.1},
                                 {2, 72, 2, 2, 24, 2, 0, 0, 20, 0.25}};
    CHECK_CASES(check_attention, cases, PLACE_ALIGNED);
}

/* Tiles of queries are 16, 32 or 128 long, and tiles of keys also 96. */
static void attention_stays_inside_each_document(void **state) {
    (void)state;
    static const PackedCase cases[] = {{{3, 19, 4, 2, 6, 2, 0, 0, 0, 0}, {1, 7}},
                                       {{2, 36, 1, 1, 8, 2, 0, 0, 0, 0}, {1, 1}},
                                       {{1, 52, 1, 1, 136, 2, 0, 0, 0, 0}, {1, 30}},
                                       {{2, 300, 2, 1, 8, 2, 0, 0, 0, 0}, {1, 70}},
                                       {{1, 531, 1, 1, 8, 12, 0, 0, 0, 0}, {100, 260}},
                                       {{1, 300, 1, 1, 8, 12, 0, 0, 0, 0}, {100, 160}},
                                       {{1, 200, 1, 1, 8, 2, 0, 0, 0, 0}, {96, 96}},
                                       {{6, 260, 1, 1, 8, 2, 0, 0, 0, 0}, {127, 129}}};
    CHECK_CASES(check_packed, cases, PLACE_ALIGNED);
}

static void attention_combines_documents_with_windows_and_dropout(void **state) {
    (void)state;
    static const PackedCase cases[] = {{{3, 300, 1, 1, 8, 2, 0, 0, 50, 0}, {1, 200}},
                                       {{2, 140, 2, 1, 32, 2, 0, 0, 0, 0.25}, {1, 90}},
                                       {{2, 72, 2, 2, 24, 2, 0, 0, 20, 0.25}, {5, 50}}};
    CHECK_CASES(check_packed, cases, PLACE_ALIGNED);
}

static void queue_both_passes(const void *op) {
    queue_attention_forward(op);
    queue_attention_backward(op);
}

/* The head sizes are not cuDNN's, which builds other kernels for documents. */
static void check_whole_documents(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Operands o = make_operands(size, dtype, (Lengths){size->seq_len, size->seq_len});
    Attention whole = o.op;
    whole.shape.has_documents = false;
    whole.documents = (Documents){0};
    if (!prepare(size, &whole.shape))
        return;
    Buffer *results[] = {o.out, o.log_sum_exp, o.d_qkv};
    buffers_upload();
    queue_attention_forward(&whole);
    queue_attention_backward(&whole);
    for (int i = 0; i < COUNT_OF(results); i++) {
        buffer_download(results[i]);
        for (int64_t j = 0; j < results[i]->count; j++) {
            expect(results[i], j, results[i]->values[j], 0);
            buffer_set(results[i], j, NAN);
        }
    }
    run(queue_both_passes, &o.op);
}

static void one_document_gives_the_bits_of_no_documents(void **state) {
    (void)state;
    static const Case cases[] = {{2, 135, 2, 1, 6, 2, 0, 0, 0, 0},
                                 {1, 235, 1, 1, 6, 2, 0, 0, 110, 0.1}};
    skip_if_only_cudnn_will_do();
    CHECK_CASES(check_whole_documents, cases, PLACE_ALIGNED);
}

static void check_differences(const Case *size, Lengths lengths) {
    Operands o = make_operands(size, DTYPE_F32, lengths);
    assert_true(prepare(size, &o.shape));
    expect_anything(o.out, 0, o.out->count);
    expect_anything(o.log_sum_exp, 0, o.log_sum_exp->count);
    run(queue_attention_forward, &o.op);
    expect_anything(o.d_qkv, 0, o.d_qkv->count);
    run(queue_attention_backward, &o.op);
    check_derivative(&(Derivative){queue_attention_forward, &o.op, o.qkv, o.out, o.d_out->values,
                                   o.d_qkv->values});
    buffers_free();
}

static void attention_backward_matches_finite_differences(void **state) {
    (void)state;
    skip_if_only_cudnn_will_do(); /* differences need fp32 */
    check_differences(&(Case){1, 4, 4, 2, 2, 1.5, 0, 0, 0, 0}, (Lengths){0});
    check_differences(&(Case){1, 5, 2, 1, 2, 1.5, 0, 0, 3, 0.3}, (Lengths){0});
    check_differences(&(Case){1, 7, 2, 1, 2, 1.5, 0, 0, 0, 0}, (Lengths){2, 4});
}

/* Half of the sequence only fills the cache; then come one token, another, and the rest at once. */
static void check_cached(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Operands o = make_operands(size, dtype, (Lengths){0});
    const int64_t length = size->seq_len, width = attention_qkv_width(&o.shape);
    const int64_t queries = size->heads * size->head_size, row = width - queries;
    Buffer *cache = buffer_new("cache", dtype, (length + 1) * row, 1);
    const int64_t ends[] = {length / 2, length / 2 + 1, length / 2 + 2, length};
    for (int64_t pass = 0, first = 0; pass < COUNT_OF(ends); first = ends[pass++]) {
        for (int64_t t = first; t < ends[pass]; t++) {
            for (int64_t i = 0; i < row; i++)
                expect(cache, t * row + i, o.qkv->values[t * width + queries + i], 0);
            for (int64_t head = 0; pass > 0 && head < size->heads; head++)
                expect_forward(&o, 0, head, t);
        }
        expect_anything(o.log_sum_exp, 0, o.log_sum_exp->count);
        CachedAttention op = {o.shape, first, dtype_at(dtype, o.qkv->data, first * width),
                              cache->data,
                              pass ? dtype_at(dtype, o.out->data, first * queries) : NULL};
        op.shape.seq_len = ends[pass] - first;
        run(queue_cached_attention, &op);
    }
}

static void cached_attention_gives_what_the_whole_sequence_does(void **state) {
    (void)state;
    static const Case cases[] = {{1, 5, 1, 1, 2, 2, 0, 0, 0, 0},
                                 {1, 19, 6, 2, 6, 12, 0, 0, 0, 0},
                                 {1, 9, 2, 1, 256, 2, 0, 0, 0, 0},
                                 {1, 21, 2, 2, 80, 2, 0, 0, 7, 0}};
    CHECK_CASES(check_cached, cases, PLACE_BOTH);
    static const Case many_keys[] = {{1, 141, 1, 1, 16, 2, 0, 0, 0, 0}};
    CHECK_CASES(check_cached, many_keys, PLACE_ALIGNED);
}

static void check_self(const void *parameters, DType dtype) {
    const Case *size = parameters;
    AttentionShape shape = shape_of(size, dtype, false);
    if (prepare(size, &shape))
        require(harness.backend->self_check(harness.device));
}

static void self_check_passes(void **state) {
    (void)state;
    static const Case cases[] = {{4, 1024, 12, 2, 128, 0, 0, 0, 0, 0},
                                 {2, 64, 2, 1, 16, 0, 0, 0, 48, 0.1}};
    CHECK_CASES(check_self, cases, PLACE_ALIGNED);
}

static void attention_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {
        {4, 256, 4, 2, 32, 2.5, 0, 0, 0, 0},     {1, 333, 4, 4, 80, 2.5, 0, 0, 0, 0},
        {3, 500, 8, 4, 64, 2.5, 0, 0, 0, 0},     {2, 1024, 12, 2, 128, 2.5, 0, 0, 0, 0},
        {1, 1024, 32, 8, 64, 2.5, 0, 0, 0, 0},   {2, 384, 4, 4, 256, 2.5, 0, 0, 0, 0},
        {1, 2048, 8, 2, 128, 2.5, 0, 0, 512, 0}, {2, 512, 12, 12, 64, 2.5, 0, 0, 0, 0.1}};
    CHECK_CASES(check_attention, cases, PLACE_ALIGNED);
    static const PackedCase packed[] = {{{2, 1024, 12, 2, 128, 2.5, 0, 0, 0, 0}, {1, 500}},
                                        {{3, 500, 8, 4, 64, 2.5, 0, 0, 0, 0}, {1, 3}},
                                        {{1, 2048, 8, 2, 128, 2.5, 0, 0, 512, 0}, {200, 900}},
                                        {{2, 512, 12, 12, 64, 2.5, 0, 0, 0, 0.1}, {1, 300}}};
    CHECK_CASES(check_packed, packed, PLACE_ALIGNED);
}

static void attention_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{3, 64, 8, 2, 128, 2.5, 0, 0, 0, 0}};
    CHECK_CASES(check_attention, cases, PLACE_ALIGNED);
}

const Test attention_tests[] = {
    TEST(MODE_SMALL, attention_is_right_for_any_head_size_and_length),
    TEST(MODE_SMALL, attention_survives_scores_that_would_overflow),
    TEST(MODE_SMALL, attention_takes_less_than_the_workload),
    TEST(MODE_SMALL, attention_sees_only_its_window),
    TEST(MODE_SMALL, attention_drops_the_same_probabilities_in_both_passes),
    TEST(MODE_SMALL, attention_stays_inside_each_document),
    TEST(MODE_SMALL, attention_combines_documents_with_windows_and_dropout),
    TEST(MODE_SMALL, one_document_gives_the_bits_of_no_documents),
    TEST(MODE_SMALL, attention_backward_matches_finite_differences),
    TEST(MODE_SMALL, cached_attention_gives_what_the_whole_sequence_does),
    TEST(MODE_LARGE, attention_is_right_at_model_sizes),
    TEST(MODE_HUGE, attention_is_right_on_huge_tensors),
    {0}};

const Test self_check_tests[] = {TEST(MODE_SMALL, self_check_passes), {0}};
