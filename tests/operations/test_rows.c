#include "tests/operations/documents.h"

typedef struct {
    int64_t tokens, width, period, first;
    bool in_place, accumulate, f32_gradient;
} Case;

static CaseDocuments documents_of(const Case *size, Lengths lengths) {
    return case_documents(divide_up(size->first + size->tokens, size->period), size->period,
                          lengths);
}

/* Where, among the rows, element i of the tokens finds its own. */
static int64_t partner_of(const Case *size, const CaseDocuments *documents, int64_t i) {
    return (int64_t)documents->positions[size->first + i / size->width] * size->width +
           i % size->width;
}

static void check_add_within(const Case *size, DType dtype, Lengths lengths) {
    const CaseDocuments documents = documents_of(size, lengths);
    const int64_t width = size->width, count = size->tokens * width, repeats = huge_repeats(count);
    Buffer *in = buffer_random("in", dtype, count, repeats, 1);
    Buffer *rows = buffer_random("rows", dtype, size->period * width, 1, 1);
    Buffer *out = size->in_place ? in : buffer_new("out", dtype, count, repeats);
    for (int64_t i = 0; i < count; i++)
        expect(out, i, in->values[i] + rows->values[partner_of(size, &documents, i)], 0);
    run(queue_add_rows, &(AddRows){dtype, size->tokens * repeats, width, size->period, size->first,
                                   in->data, rows->data, out->data, documents.device});
}

static void check_sum_within(const Case *size, DType dtype, Lengths lengths) {
    const CaseDocuments documents = documents_of(size, lengths);
    const int64_t width = size->width, count = size->tokens * width, repeats = huge_repeats(count);
    const DType gradient_dtype = size->f32_gradient ? DTYPE_F32 : dtype;
    Buffer *x = buffer_random("x", dtype, count, repeats, 1);
    const int64_t rows = lengths.longest ? min64(lengths.longest, size->period) : size->period;
    Buffer *sums = size->accumulate ? buffer_random("sums", gradient_dtype, rows * width, 1, 1)
                                    : buffer_new("sums", gradient_dtype, rows * width, 1);
    double *sum = case_doubles(sums->count), *magnitude = case_doubles(sums->count);
    for (int64_t i = 0; i < count; i++) {
        sum[partner_of(size, &documents, i)] += x->values[i];
        magnitude[partner_of(size, &documents, i)] += fabs(x->values[i]);
    }
    const int64_t terms =
        divide_up(size->tokens, lengths.longest ? lengths.shortest : size->period);
    for (int64_t i = 0; i < sums->count; i++) {
        double old = size->accumulate ? sums->values[i] : 0;
        expect(sums, i, old + sum[i] * (double)repeats,
               repeated_sum_slack(terms, repeats, fabs(old) + magnitude[i]));
    }
    run(queue_sum_rows,
        &(SumRows){dtype, gradient_dtype, size->tokens * repeats, width, size->period, size->first,
                   x->data, sums->data, size->accumulate, documents.device, lengths.longest});
}

static void check_add(const void *parameters, DType dtype) {
    check_add_within(parameters, dtype, (Lengths){0});
}

static void check_sum(const void *parameters, DType dtype) {
    check_sum_within(parameters, dtype, (Lengths){0});
}

static void check_documents(const void *parameters, DType dtype) {
    check_add_within(parameters, dtype, (Lengths){1, 12});
    buffers_free();
    check_sum_within(parameters, dtype, (Lengths){1, 12});
}

static const Case small_cases[] = {
    {1, 1, 1, 0, false, false, false},    {7, 13, 1, 4, true, true, false},
    {203, 300, 1, 0, true, false, false}, {70, 64, 1, 0, false, true, true},
    {5, 24, 9, 16, true, false, true},    {23, 19, 5, 3, false, true, false},
    {101, 16, 3, 2, true, true, true},    {6, 40, 6, 0, false, false, true}};
static const Case whole_vectors[] = {{4, 64, 2, 1, false, true, true}};

static void add_rows_repeats_its_rows_from_the_first_token(void **state) {
    (void)state;
    CHECK_CASES(check_add, small_cases, PLACE_BOTH);
    CHECK_CASES(check_add, whole_vectors, PLACE_EACH);
}

static void sum_rows_gives_each_row_its_tokens(void **state) {
    (void)state;
    CHECK_CASES(check_sum, small_cases, PLACE_BOTH);
    CHECK_CASES(check_sum, whole_vectors, PLACE_EACH);
}

/* A tensor rank's tokens begin and end inside documents. */
static void rows_count_from_each_documents_start(void **state) {
    (void)state;
    static const Case cases[] = {{60, 13, 20, 0, true, false, false},
                                 {31, 24, 19, 26, false, true, true},
                                 {3, 300, 17, 7, true, false, true},
                                 {203, 16, 5, 2, true, true, false}};
    CHECK_CASES(check_documents, cases, PLACE_ALIGNED);
}

static void sum_rows_matches_finite_differences(void **state) {
    (void)state;
    enum { TOKENS = 7, WIDTH = 5, PERIOD = 3, FIRST = 2 };
    Buffer *in = buffer_random("in", DTYPE_F32, TOKENS * WIDTH, 1, 1);
    Buffer *d_out = buffer_random("d_out", DTYPE_F32, in->count, 1, 1);
    Buffer *out = buffer_new("out", DTYPE_F32, in->count, 1);
    Buffer *rows = buffer_random("rows", DTYPE_F32, PERIOD * WIDTH, 1, 1);
    Buffer *sums = buffer_new("sums", DTYPE_F32, rows->count, 1);
    expect_anything(sums, 0, sums->count);
    run(queue_sum_rows, &(SumRows){DTYPE_F32,
                                   DTYPE_F32,
                                   TOKENS,
                                   WIDTH,
                                   PERIOD,
                                   FIRST,
                                   d_out->data,
                                   sums->data,
                                   false,
                                   {0},
                                   0});
    AddRows op = {DTYPE_F32, TOKENS, WIDTH, PERIOD, FIRST, in->data, rows->data, out->data, {0}};
    check_derivative(&(Derivative){queue_add_rows, &op, rows, out, d_out->values, sums->values});
}

static void rows_are_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{9000, 768, 1, 0, true, true, true},
                                 {4096, 768, 1024, 512, true, false, true}};
    CHECK_CASES(check_add, cases, PLACE_ALIGNED);
    CHECK_CASES(check_sum, cases, PLACE_ALIGNED);
}

static void rows_are_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 8184, 13, 5, true, true, true}};
    CHECK_CASES(check_add, cases, PLACE_ALIGNED);
    CHECK_CASES(check_sum, cases, PLACE_ALIGNED);
}

const Test rows_tests[] = {TEST(MODE_SMALL, add_rows_repeats_its_rows_from_the_first_token),
                           TEST(MODE_SMALL, sum_rows_gives_each_row_its_tokens),
                           TEST(MODE_SMALL, rows_count_from_each_documents_start),
                           TEST(MODE_SMALL, sum_rows_matches_finite_differences),
                           TEST(MODE_LARGE, rows_are_right_at_model_sizes),
                           TEST(MODE_HUGE, rows_are_right_on_huge_tensors),
                           {0}};
