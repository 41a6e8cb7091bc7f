#include "tests/operations/documents.h"

typedef struct {
    int64_t tokens, seq_len, heads, head_size, stride, rotated;
} Case;

static Buffer *make_table(const Case *size) {
    Buffer *table = buffer_new("table", DTYPE_F32, size->seq_len * size->rotated, 1);
    int64_t half = size->rotated / 2;
    for (int64_t position = 0; position < size->seq_len; position++)
        for (int64_t i = 0; i < half; i++) {
            double angle = 2 * M_PI * case_random();
            buffer_set(table, position * size->rotated + i, cos(angle));
            buffer_set(table, position * size->rotated + half + i, sin(angle));
        }
    return table;
}

static Rope make_op(const Case *size, const Buffer *x, const Buffer *table, bool inverse) {
    return (Rope){.dtype = x->dtype,
                  .tokens = size->tokens * x->repeats,
                  .seq_len = size->seq_len,
                  .heads = size->heads,
                  .head_size = size->head_size,
                  .stride = size->stride,
                  .rotated = size->rotated,
                  .x = x->data,
                  .table = table->data,
                  .inverse = inverse};
}

static int64_t document_length(const Case *size, const CaseDocuments *documents, int64_t t) {
    int64_t end = t + 1;
    while (end < round_up(size->tokens, size->seq_len) && documents->positions[end] > 0)
        end++;
    return (int64_t)documents->positions[end - 1] + 1;
}

/* With a `long_after` of 0 there is one table. The tokens before `first` are left alone. */
static void check_rotation(const Case *size, DType dtype, Lengths lengths, int64_t long_after,
                           int64_t first) {
    const int64_t half = size->rotated / 2, count = size->tokens * size->stride;
    Buffer *x = buffer_random("x", dtype, count, huge_repeats(count), 1);
    Buffer *table = make_table(size), *long_table = long_after ? make_table(size) : table;
    CaseDocuments documents =
        case_documents(divide_up(size->tokens, size->seq_len), size->seq_len, lengths);
    for (int inverse = 0; inverse < 2; inverse++) {
        for (int64_t t = first; t < size->tokens; t++) {
            const Buffer *own = long_after && document_length(size, &documents, t) > long_after
                                    ? long_table
                                    : table;
            const double *angles = own->values + (int64_t)documents.positions[t] * size->rotated;
            for (int64_t pair = 0; pair < size->heads * half; pair++) {
                int64_t i = pair % half, at = t * size->stride + pair / half * size->head_size + i;
                double c = angles[i], s = inverse ? -angles[half + i] : angles[half + i];
                double a = x->values[at], b = x->values[at + half];
                expect(x, at, a * c - b * s, sum_slack(2, fabs(a * c) + fabs(b * s)));
                expect(x, at + half, b * c + a * s, sum_slack(2, fabs(b * c) + fabs(a * s)));
            }
        }
        Rope op = make_op(size, x, table, inverse);
        op.first = first;
        op.tokens -= first;
        op.x = dtype_at(dtype, op.x, first * size->stride);
        op.documents = documents.device;
        op.long_table = long_after ? long_table->data : NULL;
        op.long_after = long_after;
        run(queue_rope, &op);
    }
}

static void check_rope(const void *parameters, DType dtype) {
    check_rotation(parameters, dtype, (Lengths){0}, 0, 0);
}

static void check_documents(const void *parameters, DType dtype) {
    check_rotation(parameters, dtype, (Lengths){1, 9}, 0, 0);
}

static void check_long_documents(const void *parameters, DType dtype) {
    check_rotation(parameters, dtype, (Lengths){3, 6}, 4, 0);
}

static void check_long_rows(const void *parameters, DType dtype) {
    check_rotation(parameters, dtype, (Lengths){0}, 20, 0);
}

static void check_later_tokens(const void *parameters, DType dtype) {
    check_rotation(parameters, dtype, (Lengths){3, 6}, 4, 25);
    check_rotation(parameters, dtype, (Lengths){0}, 0, 25);
}

/* Every third token, which is rotated as it is among all. */
static void check_kept_tokens(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t kept = size->tokens / 3, stride = size->stride;
    Buffer *all = buffer_random("all", dtype, size->tokens * stride, 1, 1);
    Buffer *x = buffer_new("x", dtype, kept * stride, 1),
           *places = buffer_integers("places", kept, 1);
    for (int64_t i = 0; i < x->count; i++) {
        ((int32_t *)places->host)[i / stride] = (int32_t)(i / stride * 3 + 1);
        buffer_set(x, i, all->values[(i / stride * 3 + 1) * stride + i % stride]);
    }
    Rope op = make_op(size, all, make_table(size), false);
    op.documents =
        case_documents(size->tokens / size->seq_len, size->seq_len, (Lengths){3, 6}).device;
    op.long_table = make_table(size)->data;
    op.long_after = 4;
    expect_anything(all, 0, all->count);
    run(queue_rope, &op);
    for (int64_t i = 0; i < x->count; i++)
        expect(x, i, all->values[(i / stride * 3 + 1) * stride + i % stride], 0);
    op.tokens = kept;
    op.x = x->data;
    op.places = places->data;
    run(queue_rope, &op);
}

static void rope_turns_kept_tokens_by_their_own_positions(void **state) {
    (void)state;
    static const Case cases[] = {{63, 21, 3, 6, 25, 6}};
    CHECK_CASES(check_kept_tokens, cases, PLACE_ALIGNED);
}

static void rope_can_start_within_a_sequence(void **state) {
    (void)state;
    static const Case cases[] = {{63, 21, 3, 6, 25, 6}};
    CHECK_CASES(check_later_tokens, cases, PLACE_ALIGNED);
}

static void rope_takes_its_other_table_for_all_of_a_long_document(void **state) {
    (void)state;
    static const Case cases[] = {{63, 21, 3, 6, 25, 6}, {40, 20, 2, 64, 192, 16}};
    CHECK_CASES(check_long_documents, cases, PLACE_ALIGNED);
    CHECK_CASES(check_long_rows, cases, PLACE_ALIGNED);
}

static void rope_counts_positions_from_each_documents_start(void **state) {
    (void)state;
    static const Case cases[] = {{69, 23, 3, 6, 25, 6}, {40, 20, 2, 64, 192, 16}};
    CHECK_CASES(check_documents, cases, PLACE_ALIGNED);
}

static void rope_rotates_only_the_named_heads(void **state) {
    (void)state;
    static const Case cases[] = {{1, 1, 1, 2, 2, 2},         {11, 4, 3, 6, 25, 6},
                                 {10, 5, 2, 24, 72, 24},     {7, 7, 5, 80, 480, 80},
                                 {6, 3, 14, 128, 2048, 128}, {3, 9, 1, 256, 257, 256},
                                 {5, 3, 3, 80, 320, 20},     {4, 4, 2, 64, 192, 16}};
    CHECK_CASES(check_rope, cases, PLACE_BOTH);
    static const Case whole_vectors[] = {{6, 3, 3, 64, 256, 64}};
    CHECK_CASES(check_rope, whole_vectors, PLACE_EACH);
}

/* The rotation is in place, so the forward pass works on a copy of its input. */
typedef struct {
    Copy copy;
    Rope rope;
} CopyAndRope;

static void queue_copy_and_rope(const void *op) {
    queue_copy(&((const CopyAndRope *)op)->copy);
    queue_rope(&((const CopyAndRope *)op)->rope);
}

static void rope_inverse_matches_finite_differences(void **state) {
    (void)state;
    static const Case size = {3, 2, 2, 6, 14, 4};
    const int64_t count = size.tokens * size.stride;
    Buffer *x = buffer_random("x", DTYPE_F32, count, 1, 1);
    Buffer *out = buffer_new("out", DTYPE_F32, count, 1);
    Buffer *gradient = buffer_random("gradient", DTYPE_F32, count, 1, 1);
    Buffer *table = make_table(&size);
    double *d_out = memcpy(case_doubles(count), gradient->values, sizeof(double) * (size_t)count);
    Rope backward = make_op(&size, gradient, table, true);
    expect_anything(gradient, 0, count);
    run(queue_rope, &backward);
    CopyAndRope op = {{COPY_ON_DEVICE, out->data, x->data, 4 * count},
                      make_op(&size, out, table, false)};
    check_derivative(&(Derivative){queue_copy_and_rope, &op, x, out, d_out, gradient->values});
}

static void rope_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{4096, 1024, 14, 128, 2048, 128}, {2048, 2048, 40, 64, 3072, 64}};
    CHECK_CASES(check_rope, cases, PLACE_ALIGNED);
}

static void rope_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 13, 40, 128, 6144, 128}};
    CHECK_CASES(check_rope, cases, PLACE_ALIGNED);
}

const Test rope_tests[] = {TEST(MODE_SMALL, rope_turns_kept_tokens_by_their_own_positions),
                           TEST(MODE_SMALL, rope_can_start_within_a_sequence),
                           TEST(MODE_SMALL, rope_takes_its_other_table_for_all_of_a_long_document),
                           TEST(MODE_SMALL, rope_rotates_only_the_named_heads),
                           TEST(MODE_SMALL, rope_counts_positions_from_each_documents_start),
                           TEST(MODE_SMALL, rope_inverse_matches_finite_differences),
                           TEST(MODE_LARGE, rope_is_right_at_model_sizes),
                           TEST(MODE_HUGE, rope_is_right_on_huge_tensors),
                           {0}};
