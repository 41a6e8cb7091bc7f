#include "tests/operations/harness.h"

typedef enum { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, BOTH_TRANSPOSED } Kind;

typedef struct {
    int64_t m, n, k;
    int64_t gap; /* between the end of a row and the start of the next */
} Case;

/* The operand as [rows, k], whichever way it is stored. */
static const double *along_k(const Buffer *operand, int64_t rows, int64_t k, int64_t stride,
                             bool k_major) {
    double *packed = case_doubles(rows * k);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < k; i++)
            packed[row * k + i] = operand->values[k_major ? i * stride + row : row * stride + i];
    return packed;
}

/* A scale of 0 stands for none. */
typedef struct {
    DType a, b, c;
    float a_scale, b_scale;
} Types;

static const float *scale_on_device(float scale) {
    return scale == 0 ? NULL : buffer_scalar("scale", scale)->data;
}

static void check_typed(const Case *size, Kind kind, Types types, bool accumulate) {
    const int64_t m = size->m, n = size->n, k = size->k;
    Matmul op = {
        .a = {.dtype = types.a, .transposed = kind == WEIGHT_GRADIENT || kind == BOTH_TRANSPOSED},
        .b = {.dtype = types.b, .transposed = kind == FORWARD || kind == BOTH_TRANSPOSED},
        .c_dtype = types.c,
        .accumulate = accumulate};
    int64_t a_columns = op.a.transposed ? m : k, b_columns = op.b.transposed ? k : n;
    op.a.stride = a_columns + size->gap;
    op.b.stride = b_columns + 2 * size->gap;
    op.c_stride = n + 3 * size->gap;

    /* A huge matmul has many tokens: they are k in a weight gradient and otherwise m. */
    int64_t m_repeats = op.a.transposed ? 1 : huge_repeats(m * max64(n, k));
    int64_t k_repeats = kind == WEIGHT_GRADIENT ? huge_repeats(k * max64(m, n)) : 1;
    Buffer *a = buffer_matrix("a", types.a, m * k / a_columns, a_columns, op.a.stride,
                              m_repeats * k_repeats);
    Buffer *b = buffer_matrix("b", types.b, n * k / b_columns, b_columns, op.b.stride, k_repeats);
    Buffer *c = buffer_matrix("c", types.c, m, accumulate ? n : 0, op.c_stride, m_repeats);
    op.m = m * m_repeats, op.n = n, op.k = k * k_repeats;
    op.a.data = a->data, op.b.data = b->data, op.c = c->data;
    op.a.scale = scale_on_device(types.a_scale), op.b.scale = scale_on_device(types.b_scale);
    const double scale =
        (double)(op.a.scale ? types.a_scale : 1) * (op.b.scale ? types.b_scale : 1);

    const double *left = along_k(a, m, k, op.a.stride, op.a.transposed);
    const double *right = along_k(b, n, k, op.b.stride, !op.b.transposed);
#pragma omp parallel for if (harness.mode != MODE_SMALL)
    for (int64_t row = 0; row < m; row++)
        for (int64_t column = 0; column < n; column++) {
            int64_t at = row * op.c_stride + column;
            double old = accumulate ? c->values[at] : 0, sum = 0, magnitude = fabs(old);
#pragma omp simd reduction(+ : sum, magnitude)
            for (int64_t i = 0; i < k; i++) {
                double term = scale * left[row * k + i] * right[column * k + i];
                sum += term;
                magnitude += fabs(term);
            }
            expect(c, at, old + sum * (double)k_repeats,
                   repeated_sum_slack(k, k_repeats, magnitude) +
                       (matmul_is_fp8(&op) ? fp8_sum_slack(magnitude) : 0));
        }
    run(queue_matmul, &op);
    buffers_free();
}

static void check_matmul(const Case *size, Kind kind, DType dtype, DType c_dtype, bool accumulate) {
    check_typed(size, kind, (Types){.a = dtype, .b = dtype, .c = c_dtype}, accumulate);
}

static void check_every_kind(const void *size, DType dtype) {
    for (Kind kind = FORWARD; kind <= BOTH_TRANSPOSED; kind++)
        for (int accumulate = 0; accumulate < 2; accumulate++) {
            check_matmul(size, kind, dtype, dtype, accumulate);
            if (dtype != DTYPE_F32)
                check_matmul(size, kind, dtype, DTYPE_F32, accumulate);
        }
}

static void check_training_kinds(const void *size, DType dtype) {
    check_matmul(size, FORWARD, dtype, dtype, false);
    check_matmul(size, INPUT_GRADIENT, dtype, dtype, true);
    check_matmul(size, WEIGHT_GRADIENT, dtype, DTYPE_F32, true);
}

static void matmul_is_right_in_every_kind(void **state) {
    (void)state;
    static const Case cases[] = {{1, 1, 1, 0},    {1, 37, 5, 0},   {19, 1, 3, 1},  {7, 9, 1, 2},
                                 {32, 48, 64, 0}, {33, 17, 29, 3}, {24, 40, 56, 8}};
    CHECK_CASES(check_every_kind, cases, PLACE_BOTH);
}

static void check_types_and_scales(const void *size, DType dtype) {
    static const float scales[][2] = {{0, 0}, {0.3f, 0}, {0, -7}, {0x1p-9f, 448}};
    for (DType b = DTYPE_F32; b <= DTYPE_F16; b++)
        for (DType c = DTYPE_F32; c <= DTYPE_F16; c++)
            for (int i = 0; i < COUNT_OF(scales); i++)
                for (Kind kind = FORWARD; kind <= BOTH_TRANSPOSED; kind++)
                    check_typed(size, kind, (Types){dtype, b, c, scales[i][0], scales[i][1]},
                                (i + kind) % 2);
}

static void matmul_takes_a_type_and_a_scale_for_each_operand(void **state) {
    (void)state;
    static const Case cases[] = {{1, 1, 1, 0}, {9, 17, 29, 3}, {16, 16, 32, 0}};
    CHECK_CASES(check_types_and_scales, cases, PLACE_BOTH);
}

/* The shapes repeat, so a plan that is cached for one alignment and used on another fails. */
static void matmul_takes_any_operand_misaligned(void **state) {
    (void)state;
    static const Case size = {16, 32, 64, 0};
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F16; dtype++)
        for (harness.misaligned = 0; harness.misaligned < 8; harness.misaligned++)
            check_training_kinds(&size, dtype);
}

static void matmul_is_right_across_cache_blocks(void **state) {
    (void)state;
    static const Case cases[] = {{301, 277, 263, 1},
                                 {2131, 45, 70, 0},
                                 {110, 530, 531, 0},
                                 {37, 2113, 66, 0},
                                 {50, 67, 2309, 0}};
    CHECK_CASES(check_training_kinds, cases, PLACE_ALIGNED);
}

static void matmul_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {
        {1024, 2048, 1536, 0}, {512, 1536, 8960, 0}, {256, 256, 16384, 0}, {128, 50257, 256, 0}};
    CHECK_CASES(check_training_kinds, cases, PLACE_ALIGNED);
}

static void check_huge_kinds(const void *size, DType dtype) {
    const Case *wide = size;
    check_matmul(wide, FORWARD, dtype, dtype, false);
    check_matmul(&(Case){wide->m, wide->k, wide->n, 0}, INPUT_GRADIENT, dtype, dtype, false);
    check_matmul(&(Case){wide->n, wide->k, wide->m, 0}, WEIGHT_GRADIENT, dtype, DTYPE_F32, true);
}

static void matmul_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 65544, 16, 0}};
    CHECK_CASES(check_huge_kinds, cases, PLACE_ALIGNED);
}

static void check_fp8_training_kinds(const void *size, DType dtype) {
    check_typed(size, FORWARD, (Types){DTYPE_E4M3, DTYPE_E4M3, dtype, 0x1p-9f, 448}, false);
    check_typed(size, FORWARD, (Types){DTYPE_E5M2, DTYPE_E4M3, dtype, 0.3f, -7}, true);
}

/* One shape meets every pair of types, with and without each scale, so a plan that is cached for
 * one and used for another fails. Only some of these have the form that runs at speed. */
static void check_fp8_forms(const void *size, DType dtype) {
    static const float scales[][2] = {{0.3f, -7}, {0, 0}, {0.3f, 0}, {0, -7}};
    for (DType a = DTYPE_E4M3; a <= DTYPE_E5M2; a++)
        for (DType b = DTYPE_E4M3; b <= DTYPE_E5M2; b++) {
            for (int i = 0; i < COUNT_OF(scales); i++)
                check_typed(size, FORWARD, (Types){a, b, dtype, scales[i][0], scales[i][1]}, i % 2);
            check_typed(size, WEIGHT_GRADIENT, (Types){a, b, dtype, 0.3f, -7}, true);
        }
}

static void fp8_matmul_is_right_in_every_form(void **state) {
    (void)state;
    static const Case cases[] = {{5, 16, 32, 16}, {1, 16, 16, 0}, {7, 9, 16, 0}, {3, 16, 21, 0}};
    harness_prepare_fp8();
    CHECK_CASES_WITHOUT_F16(check_fp8_forms, cases, PLACE_BOTH);
}

static void fp8_matmul_is_right_across_blocks(void **state) {
    (void)state;
    static const Case cases[] = {{1031, 16, 32, 0}, {19, 1040, 16, 16}, {21, 32, 4112, 0}};
    harness_prepare_fp8();
    CHECK_CASES_WITHOUT_F16(check_fp8_training_kinds, cases, PLACE_ALIGNED);
}

static void fp8_matmul_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{253, 1536, 1536, 0}, {64, 128, 16384, 0}};
    harness_prepare_fp8();
    CHECK_CASES_WITHOUT_F16(check_fp8_training_kinds, cases, PLACE_ALIGNED);
}

static void fp8_matmul_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 65552, 16, 0}, {13, 16, 4112, 0}};
    harness_prepare_fp8();
    CHECK_CASES_WITHOUT_F16(check_fp8_training_kinds, cases, PLACE_ALIGNED);
}

const Test fp8_matmul_tests[] = {TEST(MODE_SMALL, fp8_matmul_is_right_in_every_form),
                                 TEST(MODE_SMALL, fp8_matmul_is_right_across_blocks),
                                 TEST(MODE_LARGE, fp8_matmul_is_right_at_model_sizes),
                                 TEST(MODE_HUGE, fp8_matmul_is_right_on_huge_tensors),
                                 {0}};

const Test matmul_tests[] = {TEST(MODE_SMALL, matmul_is_right_in_every_kind),
                             TEST(MODE_SMALL, matmul_takes_a_type_and_a_scale_for_each_operand),
                             TEST(MODE_SMALL, matmul_takes_any_operand_misaligned),
                             TEST(MODE_SMALL, matmul_is_right_across_cache_blocks),
                             TEST(MODE_LARGE, matmul_is_right_at_model_sizes),
                             TEST(MODE_HUGE, matmul_is_right_on_huge_tensors),
                             {0}};
