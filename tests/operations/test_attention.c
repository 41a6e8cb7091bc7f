#include <stdio.h>

#include "tests/operations/attention_reference.h"

typedef struct {
    int64_t batch, seq_len, heads, kv_heads, head_size;
    double largest;      /* in q, k and v; at the usual scale, scores have a std of largest² / 3 */
    int64_t spare_batch; /* by which the prepared workload is larger */
    int64_t spare_positions;
    int64_t window;
    double dropout;
} Case;

typedef struct {
    Case size;
    Lengths lengths;
} PackedCase;

/* Zeros are one buffer of packed rows, the usual scale and the causal mask. */
typedef struct {
    double scale;
    bool apart;            /* q, k and v each have a buffer */
    int64_t q_gap, kv_gap; /* between the rows of those */
    float soft_cap;
    int64_t value_size; /* 0 for the head size */
    AttentionMask mask;
    bool examples; /* the shape bounds the documents, and each has dropout's masks of its own */
} Form;

typedef struct {
    Case size;
    Lengths lengths;
    Form form;
} FormedCase;

/* Whether this GPU's cuDNN has just refused the shape because it refuses all rows of examples. */
static bool takes_no_examples(const AttentionShape *shape) {
    return shape->most_documents && strstr(error_message(), "ragged examples need");
}

/* The refusals that docs/gpu.md lists. Any other fails the case. */
static bool is_beyond_cudnn(const AttentionShape *shape) {
    return shape->dtype == DTYPE_F32 || shape->head_size % 8 != 0 || shape->value_size % 8 != 0 ||
           (shape->mask != ATTENTION_CAUSAL && shape->has_documents && !shape->most_documents) ||
           shape->seq_len % 4 != 0 || shape->q_stride % 8 != 0 || shape->kv_stride % 8 != 0 ||
           (max64(shape->head_size, shape->value_size) > 128 &&
            strstr(error_message(), "hidden_dim")) ||
           takes_no_examples(shape) ||
           ((shape->dropout > 0 || shape->most_documents) &&
            strstr(error_message(), "Deterministic algorithm"));
}

static void skip_if_only_cudnn_will_do(void) {
    if (harness.settings.attention == ATTENTION_CUDNN)
        skip();
}

/* Returns false for a shape that is outside cuDNN's limits when only cuDNN will do. */
static bool prepare(const Case *size, const AttentionShape *shape) {
    Workload workload = {.dtype = shape->dtype, .norm_width = 1};
    workload_add_attention(&workload, shape);
    workload.attention[0].batch += size->spare_batch;
    workload.attention[0].seq_len += size->spare_positions;
    Status status = harness_prepare(&workload);
    if (status == ERROR_INPUT && harness.settings.attention == ATTENTION_CUDNN &&
        is_beyond_cudnn(shape)) {
        if (takes_no_examples(shape) && harness.cases_taken == 0) {
            harness.cases_left_out = 0;
            skip();
        }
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

static AttentionShape shape_of(const FormedCase *formed, DType dtype) {
    const Case *size = &formed->size;
    AttentionShape shape =
        attention_packed((AttentionShape){.dtype = dtype,
                                          .batch = size->batch,
                                          .seq_len = size->seq_len,
                                          .heads = size->heads,
                                          .kv_heads = size->kv_heads,
                                          .head_size = size->head_size,
                                          .value_size = formed->form.value_size,
                                          .soft_cap = formed->form.soft_cap,
                                          .window = size->window,
                                          .mask = formed->form.mask,
                                          .dropout = (float)size->dropout,
                                          .has_documents = formed->lengths.longest > 0});
    if (formed->form.scale != 0)
        shape.scale = formed->form.scale;
    if (formed->form.apart) {
        shape.q_stride = columns_of(&shape, Q) + formed->form.q_gap;
        shape.kv_stride = max64(columns_of(&shape, K), columns_of(&shape, V)) + formed->form.kv_gap;
    }
    return shape;
}

static void make_packed_inputs(Operands *o, double largest, int64_t repeats) {
    const AttentionShape *shape = &o->shape;
    const int64_t count = shape->batch * shape->seq_len * attention_qkv_width(shape);
    Buffer *qkv = buffer_random("qkv", shape->dtype, count, repeats, largest);
    Buffer *d_qkv = buffer_new("d_qkv", shape->dtype, count, repeats);
    for (int64_t part = 0, first = 0; part < PARTS; first += columns_of(shape, (int)part++))
        o->in[part] = qkv, o->d_in[part] = d_qkv, o->first[part] = first;
    attention_point_into(&o->op, qkv->data, d_qkv->data);
}

/* NaNs lie between the rows. */
static void make_separate_inputs(Operands *o, double largest, int64_t repeats) {
    static const char *const names[PARTS][2] = {{"q", "d_q"}, {"k", "d_k"}, {"v", "d_v"}};
    const AttentionShape *shape = &o->shape;
    for (int part = 0; part < PARTS; part++) {
        Buffer *in = buffer_matrix(names[part][0], shape->dtype, shape->batch * shape->seq_len,
                                   columns_of(shape, part), stride_of(shape, part), repeats);
        for (int64_t i = 0; i < in->count; i++)
            buffer_set(in, i, largest * in->values[i]);
        o->in[part] = in;
        o->d_in[part] = buffer_new(names[part][1], shape->dtype, in->count, repeats);
    }
    o->op.q = o->in[Q]->data, o->op.k = o->in[K]->data, o->op.v = o->in[V]->data;
    o->op.d_q = o->d_in[Q]->data, o->op.d_k = o->d_in[K]->data, o->op.d_v = o->d_in[V]->data;
}

/* A document's number is made from where it starts, so that no two are alike. */
static void describe_examples(Operands *o, Lengths lengths) {
    const int64_t length = o->shape.seq_len, tokens = o->shape.batch * length;
    Buffer *sequences = buffer_integers("sequences", tokens, 1);
    int64_t most = 0, count = 0;
    for (int64_t t = 0; t < tokens; t++) {
        count = t % length ? count + (o->documents.positions[t] == 0) : 1;
        most = max64(most, count);
        ((int32_t *)sequences->host)[t] =
            (int32_t)(tokens - t + (int64_t)o->documents.positions[t]);
    }
    o->op.shape.longest_document = lengths.longest;
    o->op.shape.most_documents = most + length % 3;
    o->op.place.sequences = sequences->data;
    o->op.place.starts = o->op.documents.starts;
}

static Operands make_operands(const FormedCase *formed, DType dtype) {
    const Case *size = &formed->size;
    Operands o = {.shape = shape_of(formed, dtype)};
    const int64_t tokens = size->batch * size->seq_len, out_count = tokens * out_columns(&o.shape);
    const int64_t repeats = huge_repeats(tokens * o.shape.q_stride);
    o.op = (Attention){.shape = o.shape, .place = {77, 5, 3, .first_head = 2}};
    o.op.shape.batch *= repeats;
    (formed->form.apart ? make_separate_inputs : make_packed_inputs)(&o, size->largest, repeats);
    o.out = buffer_new("out", dtype, out_count, repeats);
    o.log_sum_exp = buffer_new("log_sum_exp", DTYPE_F32, tokens * size->heads, repeats);
    o.d_out = buffer_random("d_out", dtype, out_count, repeats, 1);
    o.documents = case_documents(size->batch, size->seq_len, formed->lengths);
    o.op.out = o.out->data, o.op.log_sum_exp = o.log_sum_exp->data, o.op.d_out = o.d_out->data;
    o.op.documents = o.documents.device;
    if (formed->form.examples)
        describe_examples(&o, formed->lengths);
    return o;
}

/* Zeroes the queries, so that no probability is too small to show, and makes the values of the
 * positions from `first` on rows of the identity. */
static void set_probes(const Operands *o, int64_t first) {
    const AttentionShape *shape = &o->shape;
    for (int64_t token = 0; token < shape->batch * shape->seq_len; token++) {
        for (int64_t i = 0; i < columns_of(shape, Q); i++)
            buffer_set(o->in[Q], row_of(o, Q, token) + i, 0);
        for (int64_t i = 0; i < columns_of(shape, V); i++)
            buffer_set(o->in[V], row_of(o, V, token) + i,
                       token % shape->seq_len == first + i % shape->value_size);
    }
}

/* cuDNN's masks show in the output where the values are rows of the identity. */
static void observe_masks(const Operands *o, double rate) {
    const AttentionShape *shape = &o->shape;
    const int64_t length = shape->seq_len, size = shape->value_size, rows = o->log_sum_exp->count;
    const double *originals[PARTS];
    for (int part = 0; part < PARTS; part++)
        originals[part] = memcpy(case_doubles(o->in[part]->count), o->in[part]->values,
                                 sizeof(double) * (size_t)o->in[part]->count);
    for (int64_t first = 0; first < length; first += size) {
        set_probes(o, first);
        buffers_upload();
        queue_attention_forward(&o->op);
        buffer_download(o->out);
        for (int64_t row = 0; row < rows; row++) {
            Offsets at = offsets_of(o, row / length / shape->heads, row / length % shape->heads,
                                    row % length);
            for (int64_t j = first; j < min64(first + size, length); j++)
                o->factors[row * length + j] =
                    (o->out->values[at.out + j - first] != 0) / (1 - rate);
        }
    }
    for (int part = 0; part < PARTS; part++)
        for (int64_t i = 0; i < o->in[part]->count; i++)
            buffer_set(o->in[part], i, originals[part][i]);
}

/* Also requires the right rate, and that the last head's masks are not the first one's. */
static void find_masks(Operands *o) {
    const AttentionShape *shape = &o->shape;
    const int64_t length = shape->seq_len, square = length * length,
                  count = o->log_sum_exp->count * length;
    o->factors = case_doubles(count);
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = i / square / shape->heads, head = i / square % shape->heads;
        const int64_t t = i / length % length;
        int64_t start = 0;
        uint64_t key = mask_head_key(&o->op.place, row, head);
        if (o->op.place.sequences) {
            start = t - (int64_t)o->documents.positions[row * length + t];
            key = mask_global_key(&o->op.place, (shape->batch - row) * length - start, head);
        }
        o->factors[i] = mask_factor(mask_rate(shape->dropout), mask_row_key(key, t - start),
                                    i % length - start);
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
        int64_t row = i / square / shape->heads;
        bool visible = first_seen(o, row, t) <= j && j < keys_end(o, row, t);
        seen += visible;
        dropped += visible && o->factors[i] == 0;
    }
    if (fabs(dropped - seen * rate) > 5 * sqrt(seen * rate * (1 - rate)))
        case_fail("%g of %g probabilities were dropped", dropped, seen);
    assert_memory_not_equal(o->factors, o->factors + count - square,
                            sizeof(double) * (size_t)square);
}

static void check_formed(const void *parameters, DType dtype) {
    const FormedCase *formed = parameters;
    const Case *size = &formed->size;
    Operands o = make_operands(formed, dtype);
    if (!prepare(size, &o.op.shape))
        return;
    if (size->dropout > 0)
        find_masks(&o);
#pragma omp parallel for if (harness.mode != MODE_SMALL)
    for (int64_t job = 0; job < size->batch * size->heads; job++)
        for (int64_t t = 0; t < size->seq_len; t++)
            expect_attention_forward(&o, job / size->heads, job % size->heads, t,
                                     job * size->seq_len + t);
    Attention forward = o.op;
    forward.d_out = forward.d_q = forward.d_k = forward.d_v = NULL;
    run(queue_attention_forward, &forward);
    expect_attention_backward(&o);
    run(queue_attention_backward, &o.op);
}

static void check_packed(const void *parameters, DType dtype) {
    const PackedCase *packed = parameters;
    check_formed(&(FormedCase){.size = packed->size, .lengths = packed->lengths}, dtype);
}

static void check_attention(const void *parameters, DType dtype) {
    check_formed(&(FormedCase){.size = *(const Case *)parameters}, dtype);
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

/* Heads that cuDNN takes as ragged, in rows of two to four slots. */
static void attention_takes_any_count_of_documents_in_a_row(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {.size = {2, 36, 2, 1, 16, 2, 0, 0, 0, 0}, .lengths = {1, 1}},
        {.size = {3, 4, 1, 1, 16, 2, 0, 0, 0, 0}, .lengths = {4, 4}},
        {.size = {3, 260, 1, 1, 16, 2, 0, 0, 0, 0}, .lengths = {1, 260}},
        {.size = {1, 580, 1, 1, 16, 12, 0, 0, 40, 0}, .lengths = {1, 150}},
        {{2, 68, 6, 2, 32, 2, 0, 0, 0, 0},
         {1, 30},
         {0.3, true, 8, 24, 1.5f, 16, .mask = ATTENTION_CAUSAL}}};
    CHECK_CASES(check_formed, cases, PLACE_ALIGNED);
}

static void attention_takes_separate_buffers_with_any_strides(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {{2, 36, 4, 2, 16, 2, 0, 0, 0, 0}, {0}, {0, true, 0, 0, .soft_cap = 0}},
        {{3, 19, 3, 1, 6, 2, 0, 0, 0, 0}, {0}, {0, true, 1, 5, .soft_cap = 0}},
        {{2, 20, 2, 2, 8, 2, 0, 0, 0, 0}, {0}, {0, true, 8, 4, .soft_cap = 0}},
        {{2, 140, 2, 1, 8, 2, 0, 0, 50, 0.25}, {1, 90}, {0, true, 8, 40, .soft_cap = 0}}};
    CHECK_CASES(check_formed, cases, PLACE_ALIGNED);
    static const FormedCase whole_vectors[] = {
        {{1, 16, 2, 1, 32, 2, 0, 0, 0, 0}, {0}, {0, true, 0, 8, .soft_cap = 0}}};
    CHECK_CASES(check_formed, whole_vectors, PLACE_EACH);
}

/* One shape comes twice, so a plan that is kept for another scale fails. */
static void attention_takes_any_scale(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {{2, 36, 4, 2, 16, 2, 0, 0, 0, 0}, {0}, {1, false, 0, 0, .soft_cap = 0}},
        {{2, 36, 4, 2, 16, 2, 0, 0, 0, 0}, {0}, {0.03, false, 0, 0, .soft_cap = 0}},
        {{1, 132, 2, 1, 8, 2, 0, 0, 0, 0}, {1, 90}, {0.7, true, 8, 0, .soft_cap = 0}}};
    CHECK_CASES(check_formed, cases, PLACE_ALIGNED);
}

/* The first cap bends most scores, and the last must leave them as exact as no cap does. */
static void attention_caps_its_scores(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {{2, 140, 2, 1, 16, 2, 0, 0, 50, 0}, {1, 90}, {.scale = 0.4, .soft_cap = 1.5f}},
        {{1, 36, 2, 2, 8, 12, 0, 0, 0, 0.25}, {0}, {.soft_cap = 50}},
        {{1, 19, 2, 1, 6, 2, 0, 0, 0, 0}, {0}, {.soft_cap = 1e6f}}};
    CHECK_CASES(check_formed, cases, PLACE_ALIGNED);
}

static void attention_takes_wide_heads_and_values_of_another_size(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {{2, 140, 4, 2, 24, 2, 0, 0, 0, 0}, {1, 90}, {.value_size = 16}},
        {{1, 36, 2, 2, 8, 2, 0, 0, 0, 0.25}, {0}, {.apart = true, .value_size = 72}},
        {{2, 19, 3, 3, 22, 2, 0, 0, 7, 0}, {0}, {.value_size = 10}},
        {.size = {1, 20, 2, 1, 512, 2, 0, 0, 0, 0}},
        {.size = {1, 21, 1, 1, 258, 2, 0, 0, 9, 0}}};
    CHECK_CASES(check_formed, cases, PLACE_ALIGNED);
}

#define UNMASKED .mask = ATTENTION_BIDIRECTIONAL

static void bidirectional_attention_sees_the_whole_sequence(void **state) {
    (void)state;
    static const FormedCase cases[] = {{{1, 1, 1, 1, 2, 2, 0, 0, 0, 0}, {0}, {UNMASKED}},
                                       {{3, 19, 4, 2, 6, 2, 0, 0, 0, 0.5}, {0}, {UNMASKED}},
                                       {{1, 140, 2, 1, 16, 12, 0, 0, 0, 0}, {0}, {UNMASKED}},
                                       {{2, 36, 2, 2, 16, 2, 0, 0, 0, 0.25}, {0}, {UNMASKED}},
                                       {{1, 20, 1, 1, 136, 2, 0, 0, 0, 0}, {0}, {UNMASKED}}};
    CHECK_CASES(check_formed, cases, PLACE_ALIGNED);
}

static void bidirectional_attention_sees_the_whole_document_and_no_more(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {{3, 19, 4, 2, 6, 2, 0, 0, 0, 0}, {1, 7}, {UNMASKED}},
        {{2, 36, 1, 1, 16, 2, 0, 0, 0, 0}, {1, 1}, {UNMASKED}},
        {{1, 580, 1, 1, 16, 12, 0, 0, 0, 0}, {20, 280}, {UNMASKED}},
        {{2, 260, 1, 1, 8, 2, 0, 0, 0, 0}, {127, 129}, {UNMASKED}},
        {{2, 140, 2, 1, 32, 2, 0, 0, 0, 0.25}, {1, 90}, {UNMASKED}},
        {{1, 260, 1, 1, 8, 2, 0, 0, 0, 0}, {127, 129}, {UNMASKED, .examples = true}},
        {{2, 68, 6, 2, 32, 2, 0, 0, 0, 0}, {1, 30}, {0.3, true, 8, 24, 1.5f, 16, UNMASKED}}};
    CHECK_CASES(check_formed, cases, PLACE_ALIGNED);
}

/* One prepared shape serves shorter rows too. */
static void attention_takes_rows_of_examples_with_masks_of_their_own(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {{1, 64, 2, 2, 16, 2, 0, 0, 0, 0}, {1, 20}, {UNMASKED, .examples = true}},
        {{1, 580, 1, 1, 16, 2, 0, 60, 0, 0}, {1, 150}, {UNMASKED, .examples = true}},
        {{2, 68, 4, 2, 32, 2, 0, 28, 0, 0.25}, {1, 30}, {UNMASKED, .examples = true}},
        {{1, 140, 2, 1, 32, 2, 0, 0, 20, 0.25}, {30, 90}, {.examples = true}},
        {{1, 36, 2, 1, 16, 2, 0, 92, 0, 0}, {36, 36}, {.soft_cap = 1.5f, .examples = true}},
        {{1, 36, 2, 1, 16, 2, 0, 0, 0, 0}, {1, 1}, {.soft_cap = 1.5f, UNMASKED, .examples = true}}};
    CHECK_CASES(check_formed, cases, PLACE_ALIGNED);
}

/* What the kernels derive from the scale is what fp32 gives from the head size. */
static void the_usual_scale_gives_each_kernel_a_correctly_rounded_factor(void **state) {
    (void)state;
    const float log2_e = 1.4426950408889634f;
    for (int size = 2; size <= ATTENTION_MAX_HEAD_SIZE; size += 2) {
        const double scale = attention_scale(size);
        const float root = sqrtf((float)size);
        assert_true((float)scale == 1 / root);
        assert_true((float)(log2_e * scale) == log2_e / root);
        assert_true((float)(1 / scale) == root);
    }
}

static void queue_both_passes(const void *op) {
    queue_attention_forward(op);
    queue_attention_backward(op);
}

/* The head sizes are not cuDNN's, which builds other kernels for documents. */
static void check_whole_documents(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Operands o = make_operands(
        &(FormedCase){.size = *size, .lengths = {size->seq_len, size->seq_len}}, dtype);
    Attention whole = o.op;
    whole.shape.has_documents = false;
    whole.documents = (Documents){0};
    if (!prepare(size, &whole.shape))
        return;
    Buffer *results[] = {o.out, o.log_sum_exp, o.d_in[Q]};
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
    Operands o = make_operands(&(FormedCase){.size = *size, .lengths = lengths}, DTYPE_F32);
    assert_true(prepare(size, &o.shape));
    expect_anything(o.out, 0, o.out->count);
    expect_anything(o.log_sum_exp, 0, o.log_sum_exp->count);
    run(queue_attention_forward, &o.op);
    expect_anything(o.d_in[Q], 0, o.d_in[Q]->count);
    run(queue_attention_backward, &o.op);
    check_derivative(&(Derivative){queue_attention_forward, &o.op, o.in[Q], o.out, o.d_out->values,
                                   o.d_in[Q]->values});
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
static void check_formed_cached(const void *parameters, DType dtype) {
    const FormedCase *formed = parameters;
    const Case *size = &formed->size;
    Operands o = make_operands(formed, dtype);
    const int64_t length = size->seq_len, keys = columns_of(&o.shape, K);
    const int64_t width = attention_cache_width(&o.shape);
    Buffer *cache = buffer_new("cache", dtype, (length + 1) * width, 1);
    const int64_t ends[] = {length / 2, length / 2 + 1, length / 2 + 2, length};
    for (int64_t pass = 0, first = 0; pass < COUNT_OF(ends); first = ends[pass++]) {
        for (int64_t t = first; t < ends[pass]; t++) {
            for (int64_t i = 0; i < keys; i++)
                expect(cache, t * width + i, o.in[K]->values[row_of(&o, K, t) + i], 0);
            for (int64_t i = keys; i < width; i++)
                expect(cache, t * width + i, o.in[V]->values[row_of(&o, V, t) + i - keys], 0);
            for (int64_t head = 0; pass > 0 && head < size->heads; head++)
                expect_attention_forward(&o, 0, head, t, head * (ends[pass] - first) + t - first);
        }
        CachedAttention op = {
            .shape = o.shape,
            .first = first,
            .q = dtype_at(dtype, o.in[Q]->data, row_of(&o, Q, first)),
            .k = dtype_at(dtype, o.in[K]->data, row_of(&o, K, first)),
            .v = dtype_at(dtype, o.in[V]->data, row_of(&o, V, first)),
            .cache = cache->data,
            .out = pass ? dtype_at(dtype, o.out->data, first * out_columns(&o.shape)) : NULL,
            .log_sum_exp = o.log_sum_exp->data};
        op.shape.seq_len = ends[pass] - first;
        run(queue_cached_attention, &op);
    }
}

static void check_cached(const void *parameters, DType dtype) {
    check_formed_cached(&(FormedCase){.size = *(const Case *)parameters}, dtype);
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

static void cached_attention_takes_separate_buffers_and_any_scale(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {{1, 19, 6, 2, 6, 2, 0, 0, 0, 0}, {0}, {1, true, 1, 5, .soft_cap = 0}},
        {{1, 9, 2, 1, 32, 2, 0, 0, 4, 0}, {0}, {0.03, true, 0, 8, .soft_cap = 0}}};
    CHECK_CASES(check_formed_cached, cases, PLACE_BOTH);
}

static void cached_attention_takes_a_cap_wide_heads_and_values_of_another_size(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {{1, 19, 6, 2, 22, 2, 0, 0, 0, 0}, {0}, {.soft_cap = 1.5f, .value_size = 10}},
        {.size = {1, 9, 2, 1, 512, 2, 0, 0, 0, 0}},
        {{1, 9, 2, 2, 6, 2, 0, 0, 4, 0}, {0}, {.value_size = 258}}};
    CHECK_CASES(check_formed_cached, cases, PLACE_BOTH);
}

static void check_self(const void *parameters, DType dtype) {
    const FormedCase *formed = parameters;
    AttentionShape shape = shape_of(formed, dtype);
    if (formed->form.examples)
        shape.longest_document = formed->lengths.longest, shape.most_documents = 40;
    if (prepare(&formed->size, &shape))
        require(harness.backend->self_check(harness.device));
}

static void self_check_passes(void **state) {
    (void)state;
    static const FormedCase cases[] = {
        {.size = {4, 1024, 12, 2, 128, 0, 0, 0, 0, 0}},
        {.size = {2, 64, 2, 1, 16, 0, 0, 0, 48, 0.1}},
        {.size = {2, 4096, 2, 1, 16, 0, 0, 0, 0, 0}, .lengths = {1, 1}},
        {.size = {2, 64, 4, 2, 16, 0, 0, 0, 0, 0.1}, .form = {1, true, 8, 0, .soft_cap = 0}},
        {{2, 64, 2, 2, 16, 0, 0, 0, 0, 0}, {0}, {UNMASKED}},
        {{1, 4096, 2, 2, 16, 0, 0, 0, 0, 0.1}, {1, 128}, {UNMASKED, .examples = true}},
        {.size = {2, 64, 2, 1, 24, 0, 0, 0, 0, 0}, .form = {.soft_cap = 50, .value_size = 16}}};
    CHECK_CASES(check_self, cases, PLACE_ALIGNED);
}

static void self_check_passes_with_every_kind_of_matmul(void **state) {
    (void)state;
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F16; dtype++) {
        require(harness_prepare(&(Workload){.dtype = dtype,
                                            .norm_width = 8,
                                            .has_groups = true,
                                            .has_gelu_matmuls = true,
                                            .has_batched_matmuls = true,
                                            .fp8 = harness.has_fp8}));
        require(harness.backend->self_check(harness.device));
    }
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
    TEST(MODE_SMALL, attention_takes_any_count_of_documents_in_a_row),
    TEST(MODE_SMALL, attention_takes_separate_buffers_with_any_strides),
    TEST(MODE_SMALL, attention_takes_any_scale),
    TEST(MODE_SMALL, attention_caps_its_scores),
    TEST(MODE_SMALL, bidirectional_attention_sees_the_whole_sequence),
    TEST(MODE_SMALL, bidirectional_attention_sees_the_whole_document_and_no_more),
    TEST(MODE_SMALL, attention_takes_rows_of_examples_with_masks_of_their_own),
    TEST(MODE_SMALL, attention_takes_wide_heads_and_values_of_another_size),
    TEST(MODE_SMALL, the_usual_scale_gives_each_kernel_a_correctly_rounded_factor),
    TEST(MODE_SMALL, one_document_gives_the_bits_of_no_documents),
    TEST(MODE_SMALL, attention_backward_matches_finite_differences),
    TEST(MODE_SMALL, cached_attention_gives_what_the_whole_sequence_does),
    TEST(MODE_SMALL, cached_attention_takes_separate_buffers_and_any_scale),
    TEST(MODE_SMALL, cached_attention_takes_a_cap_wide_heads_and_values_of_another_size),
    TEST(MODE_LARGE, attention_is_right_at_model_sizes),
    TEST(MODE_HUGE, attention_is_right_on_huge_tensors),
    {0}};

const Test self_check_tests[] = {TEST(MODE_SMALL, self_check_passes),
                                 TEST(MODE_SMALL, self_check_passes_with_every_kind_of_matmul),
                                 {0}};
