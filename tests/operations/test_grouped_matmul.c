#include "tests/operations/harness.h"

typedef enum { FORWARD, BIASED_FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT } Kind;

enum { PATTERN = 7, MAX_GROUPS = 300 };

/* Each group's matrix is [out, in]. The groups' sizes go round the pattern. */
typedef struct {
    int64_t out, in, groups;
    int32_t pattern[PATTERN];
    int64_t gap; /* after each row, and after each matrix */
} Case;

static RowGroups groups_of(const Case *size, int32_t sizes[MAX_GROUPS]) {
    for (int group = 0; group < size->groups; group++)
        sizes[group] = size->pattern[group % PATTERN];
    return (RowGroups){size->groups, sizes};
}

/* A result's element is old + Σ a[i · a_step] · b[i · b_step]. */
typedef struct {
    const double *a, *b;
    int64_t a_step, b_step, terms;
} Dot;

static void expect_dot(Buffer *c, int64_t at, Dot dot, double old, bool may_round_early) {
    double sum = 0, magnitude = fabs(old);
    for (int64_t i = 0; i < dot.terms; i++) {
        double term = dot.a[i * dot.a_step] * dot.b[i * dot.b_step];
        sum += term, magnitude += fabs(term);
    }
    double early = may_round_early ? early_rounding(c->dtype, sum) : 0;
    expect(c, at, old + sum, sum_slack(dot.terms + 1, magnitude) + early);
}

static void check_rows_times_matrices(const Case *size, DType dtype, Kind kind, bool accumulate) {
    int32_t sizes[MAX_GROUPS];
    const RowGroups groups = groups_of(size, sizes);
    const bool forward = kind != INPUT_GRADIENT;
    const int64_t n = forward ? size->out : size->in, k = forward ? size->in : size->out;
    const int64_t rows = max64(row_groups_total(groups), 1), stride = size->in + size->gap;
    const int64_t each = (size->out + size->gap) * stride;
    Buffer *a = buffer_matrix("a", dtype, rows, k, k + size->gap, 1);
    Buffer *b = buffer_matrix("b", dtype, groups.count * each / stride, size->in, stride, 1);
    Buffer *c = buffer_matrix("c", dtype, rows, accumulate ? n : 0, n + size->gap, 1);
    Buffer *bias =
        kind == BIASED_FORWARD ? buffer_random("bias", dtype, groups.count * n, 1, 4) : NULL;
    for (int64_t group = 0, first = 0; group < groups.count; first += sizes[group++])
#pragma omp parallel for if (harness.mode != MODE_SMALL)
        for (int64_t row = first; row < first + sizes[group]; row++)
            for (int64_t j = 0; j < n; j++) {
                int64_t at = row * (n + size->gap) + j;
                Dot dot = {a->values + row * (k + size->gap),
                           b->values + group * each + j * (forward ? stride : 1), 1,
                           forward ? 1 : stride, k};
                double old = bias ? bias->values[group * n + j] : accumulate ? c->values[at] : 0;
                expect_dot(c, at, dot, old, bias != NULL);
            }
    run(queue_grouped_matmul, &(GroupedMatmul){{.n = n,
                                                .k = k,
                                                .a = {a->data, dtype, k + size->gap, false, NULL},
                                                .b = {b->data, dtype, stride, forward, NULL},
                                                .c = c->data,
                                                .c_dtype = dtype,
                                                .c_stride = n + size->gap,
                                                .accumulate = accumulate},
                                               groups,
                                               each,
                                               bias ? bias->data : NULL});
    buffers_free();
}

static void check_weight_gradient(const Case *size, DType dtype, DType c_dtype, bool accumulate) {
    int32_t sizes[MAX_GROUPS];
    const RowGroups groups = groups_of(size, sizes);
    const int64_t m = size->out, n = size->in, rows = max64(row_groups_total(groups), 1);
    const int64_t a_stride = m + size->gap, stride = n + size->gap, each = a_stride * stride;
    Buffer *a = buffer_matrix("a", dtype, rows, m, a_stride, 1);
    Buffer *b = buffer_matrix("b", dtype, rows, n, stride, 1);
    Buffer *c = buffer_matrix("c", c_dtype, groups.count * a_stride, accumulate ? n : 0, stride, 1);
    for (int64_t group = 0, first = 0; group < groups.count; first += sizes[group++])
#pragma omp parallel for if (harness.mode != MODE_SMALL)
        for (int64_t i = 0; i < m; i++)
            for (int64_t j = 0; j < n; j++) {
                int64_t at = group * each + i * stride + j;
                Dot dot = {a->values + first * a_stride + i, b->values + first * stride + j,
                           a_stride, stride, sizes[group]};
                expect_dot(c, at, dot, accumulate ? c->values[at] : 0, false);
            }
    run(queue_grouped_matmul,
        &(GroupedMatmul){.matmul = {.m = m,
                                    .n = n,
                                    .a = {a->data, dtype, a_stride, true, NULL},
                                    .b = {b->data, dtype, stride, false, NULL},
                                    .c = c->data,
                                    .c_dtype = c_dtype,
                                    .c_stride = stride,
                                    .accumulate = accumulate},
                         .groups = groups,
                         .matrix_stride = each});
    buffers_free();
}

static void check_training_kinds(const void *size, DType dtype) {
    check_rows_times_matrices(size, dtype, BIASED_FORWARD, false);
    check_rows_times_matrices(size, dtype, INPUT_GRADIENT, false);
    check_weight_gradient(size, dtype, DTYPE_F32, false);
}

static void check_every_kind(const void *size, DType dtype) {
    check_training_kinds(size, dtype);
    check_rows_times_matrices(size, dtype, FORWARD, false);
    check_rows_times_matrices(size, dtype, FORWARD, true);
    check_rows_times_matrices(size, dtype, INPUT_GRADIENT, true);
    check_weight_gradient(size, dtype, DTYPE_F32, true);
    for (int accumulate = 0; accumulate < 2 && dtype != DTYPE_F32; accumulate++)
        check_weight_gradient(size, dtype, dtype, accumulate);
}

static void grouped_matmul_is_right_whichever_groups_are_empty(void **state) {
    (void)state;
    static const Case cases[] = {{13, 9, 7, {0, 5, 1, 0, 0, 17, 0}, 1},
                                 {1, 1, 1, {1}, 0},
                                 {8, 16, 3, {0, 0, 0}, 0},
                                 {24, 16, 4, {0, 0, 70, 0}, 0},
                                 {16, 8, 23, {3, 1, 4, 1, 5, 9, 2}, 8}};
    CHECK_CASES(check_every_kind, cases, PLACE_BOTH);
}

static void grouped_matmul_is_right_across_cache_blocks(void **state) {
    (void)state;
    static const Case cases[] = {{70, 531, 4, {33, 0, 2, 19}, 0},
                                 {531, 70, 3, {7, 40, 1}, 1},
                                 {66, 45, 3, {1, 1100, 130}, 0}};
    CHECK_CASES(check_training_kinds, cases, PLACE_ALIGNED);
}

/* A workload with groups lets the CPU hand large ones to oneDNN, in padded blocks. */
static void prepare_for_groups(void) {
    require(harness_prepare(&(Workload){.dtype = DTYPE_BF16, .norm_width = 1, .has_groups = true}));
}

static void grouped_matmul_is_right_on_tall_groups(void **state) {
    (void)state;
    prepare_for_groups();
    static const Case cases[] = {{64, 67, 3, {1024, 0, 1061}, 0}};
    CHECK_CASES(check_training_kinds, cases, PLACE_ALIGNED);
}

static void grouped_matmul_is_right_at_model_sizes(void **state) {
    (void)state;
    prepare_for_groups();
    static const Case cases[] = {{1536, 2048, 9, {256, 17, 0, 300, 1000, 64, 1}, 0}};
    CHECK_CASES(check_training_kinds, cases, PLACE_ALIGNED);
}

static void check_sums_as(const Case *size, DType dtype, DType gradient_dtype, bool accumulate) {
    int32_t sizes[MAX_GROUPS];
    const RowGroups groups = groups_of(size, sizes);
    const int64_t width = size->out;
    Buffer *x = buffer_random("x", dtype, max64(row_groups_total(groups), 1) * width, 1, 1);
    Buffer *sums =
        buffer_matrix("sums", gradient_dtype, groups.count, accumulate ? width : 0, width, 1);
    const double one = 1;
    for (int64_t group = 0, first = 0; group < groups.count; first += sizes[group++])
        for (int64_t j = 0, at = group * width; j < width; j++, at++)
            expect_dot(sums, at, (Dot){x->values + first * width + j, &one, width, 0, sizes[group]},
                       accumulate ? sums->values[at] : 0, false);
    run(queue_grouped_sum_rows,
        &(GroupedSumRows){dtype, gradient_dtype, groups, width, x->data, sums->data, accumulate});
    buffers_free();
}

static void check_sums(const void *size, DType dtype) {
    check_sums_as(size, dtype, dtype, true);
    check_sums_as(size, dtype, DTYPE_F32, false);
}

static void grouped_sum_rows_adds_up_each_group(void **state) {
    (void)state;
    static const Case cases[] = {{.out = 523, .groups = 5, .pattern = {0, 70, 1, 0, 9}},
                                 {.out = 8, .groups = 2},
                                 {.out = 3, .groups = MAX_GROUPS, .pattern = {1, 0, 2, 3}}};
    CHECK_CASES(check_sums, cases, PLACE_BOTH);
}

const Test grouped_matmul_tests[] = {
    TEST(MODE_SMALL, grouped_matmul_is_right_whichever_groups_are_empty),
    TEST(MODE_SMALL, grouped_matmul_is_right_across_cache_blocks),
    TEST(MODE_SMALL, grouped_matmul_is_right_on_tall_groups),
    TEST(MODE_SMALL, grouped_sum_rows_adds_up_each_group),
    TEST(MODE_LARGE, grouped_matmul_is_right_at_model_sizes),
    {0}};
