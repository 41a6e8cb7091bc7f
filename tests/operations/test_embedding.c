#include "tests/operations/harness.h"

typedef struct {
    int64_t tokens, width, first_id, table_rows;
    int64_t vocabulary; /* ids lie below this; a huge case has them all in its table */
} Case;

typedef struct {
    int64_t repeats;
    Buffer *ids, *order;
} Tokens;

/* In a huge case, each repeat of the tokens points into its own repeat of the table. */
static Tokens make_tokens(const Case *size) {
    int64_t count = size->tokens, repeats = huge_repeats(count * size->width);
    Tokens tokens = {.repeats = repeats, .ids = buffer_integers("ids", count * repeats, 1)};
    tokens.order = buffer_integers("order", count * repeats, 1);
    int32_t *ids = tokens.ids->host, *order = tokens.order->host;
    for (int32_t t = 0; t < count; t++) {
        ids[t] = (int32_t)(case_random() * case_random() * (double)size->vocabulary);
        int32_t place = t;
        for (; place > 0 && ids[order[place - 1]] > ids[t]; place--)
            order[place] = order[place - 1];
        order[place] = t;
    }
    for (int64_t t = count; t < count * repeats; t++) {
        ids[t] = ids[t - count] + (int32_t)size->table_rows;
        order[t] = order[t - count] + (int32_t)count;
    }
    return tokens;
}

static void check_lookup(const Case *size, DType dtype, bool keeps_others) {
    const int64_t width = size->width;
    Tokens tokens = make_tokens(size);
    Buffer *table = buffer_random("table", dtype, size->table_rows * width, tokens.repeats, 1);
    Buffer *out = buffer_random("out", dtype, size->tokens * width, tokens.repeats, 1);
    for (int64_t t = 0; t < size->tokens; t++) {
        int64_t row = ((int32_t *)tokens.ids->host)[t] - size->first_id;
        bool held = 0 <= row && row < size->table_rows;
        for (int64_t i = 0; i < width && (held || !keeps_others); i++)
            expect(out, t * width + i, held ? table->values[row * width + i] : 0, 0);
    }
    run(queue_embedding_forward,
        &(EmbeddingForward){dtype, size->tokens * tokens.repeats, width, size->first_id,
                            size->table_rows * tokens.repeats, tokens.ids->data, table->data,
                            out->data, keeps_others});
}

static void check_forward(const Case *size, DType dtype) {
    check_lookup(size, dtype, false);
    if (harness.mode == MODE_SMALL)
        check_lookup(size, dtype, true);
}

/* The order of the sum is part of the contract, so the result is exact. */
static void check_backward(const Case *size, DType dtype, DType gradient_dtype) {
    const int64_t width = size->width;
    Tokens tokens = make_tokens(size);
    Buffer *d_out = buffer_random("d_out", dtype, size->tokens * width, tokens.repeats, 1);
    Buffer *d_table =
        buffer_random("d_table", gradient_dtype, size->table_rows * width, tokens.repeats, 1);
    double *sums = case_doubles(d_table->count);
    for (int64_t t = 0; t < size->tokens; t++) {
        int64_t row = ((int32_t *)tokens.ids->host)[t] - size->first_id;
        for (int64_t i = 0; 0 <= row && row < size->table_rows && i < width; i++) {
            int64_t at = row * width + i;
            sums[at] = round_to(DTYPE_F32, sums[at] + d_out->values[t * width + i]);
            expect(d_table, at, d_table->values[at] + sums[at], 0);
        }
    }
    run(queue_embedding_backward,
        &(EmbeddingBackward){dtype, gradient_dtype, size->tokens * tokens.repeats, width,
                             size->first_id, size->table_rows * tokens.repeats, tokens.ids->data,
                             tokens.order->data, d_out->data, d_table->data});
}

static void check_embedding(const void *size, DType dtype) {
    check_forward(size, dtype);
    buffers_free();
    if (dtype != DTYPE_F32) {
        check_backward(size, dtype, DTYPE_F32);
        buffers_free();
    }
    check_backward(size, dtype, dtype);
}

static void embedding_is_right_on_any_part_of_the_vocabulary(void **state) {
    (void)state;
    static const Case cases[] = {{1, 1, 0, 1, 1},           {37, 13, 0, 11, 11}, {70, 24, 5, 9, 30},
                                 {9, 8, 30, 0, 30},         {300, 7, 0, 1, 1},   {5, 2100, 0, 3, 3},
                                 {21, 16, 70000, 40, 70040}};
    CHECK_CASES(check_embedding, cases, PLACE_BOTH);
    static const Case whole_vectors[] = {{12, 64, 0, 7, 7}};
    CHECK_CASES(check_embedding, whole_vectors, PLACE_EACH);
}

static void check_differences(const void *parameters, DType dtype) {
    if (dtype != DTYPE_F32)
        return;
    const Case *size = parameters;
    Tokens tokens = make_tokens(size);
    Buffer *table = buffer_random("table", dtype, size->table_rows * size->width, 1, 1);
    Buffer *d_table = buffer_random("d_table", dtype, table->count, 1, 0);
    Buffer *out = buffer_new("out", dtype, size->tokens * size->width, 1);
    Buffer *d_out = buffer_random("d_out", dtype, out->count, 1, 1);
    expect_anything(d_table, 0, d_table->count);
    run(queue_embedding_backward,
        &(EmbeddingBackward){dtype, dtype, size->tokens, size->width, size->first_id,
                             size->table_rows, tokens.ids->data, tokens.order->data, d_out->data,
                             d_table->data});
    EmbeddingForward op = {dtype,          size->tokens,     size->width,
                           size->first_id, size->table_rows, tokens.ids->data,
                           table->data,    out->data,        false};
    check_derivative(
        &(Derivative){queue_embedding_forward, &op, table, out, d_out->values, d_table->values});
}

static void embedding_backward_matches_finite_differences(void **state) {
    (void)state;
    static const Case cases[] = {{12, 3, 1, 4, 7}};
    CHECK_CASES(check_differences, cases, PLACE_ALIGNED);
}

static void embedding_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{8192, 1536, 0, 8000, 8000}, {4096, 4096, 1000, 2000, 32000}};
    CHECK_CASES(check_embedding, cases, PLACE_ALIGNED);
}

static void embedding_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 8200, 0, 13, 13}};
    CHECK_CASES(check_embedding, cases, PLACE_ALIGNED);
}

static void check_one_hot(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Tokens tokens = make_tokens(size);
    const int64_t width = size->width;
    Buffer *out = buffer_new("out", dtype, size->tokens * width, 1);
    for (int64_t i = 0; i < out->count; i++)
        expect(out, i, ((int32_t *)tokens.ids->host)[i / width] == i % width, 0);
    run(queue_one_hot, &(OneHot){dtype, size->tokens, width, tokens.ids->data, out->data});
}

static void one_hot_marks_the_column_of_each_id(void **state) {
    (void)state;
    static const Case cases[] = {{37, 8, 0, 2, 2}, {300, 11, 0, 14, 14}, {1, 1, 0, 1, 1}};
    CHECK_CASES(check_one_hot, cases, PLACE_BOTH);
}

const Test embedding_tests[] = {TEST(MODE_SMALL, embedding_is_right_on_any_part_of_the_vocabulary),
                                TEST(MODE_SMALL, embedding_backward_matches_finite_differences),
                                TEST(MODE_SMALL, one_hot_marks_the_column_of_each_id),
                                TEST(MODE_LARGE, embedding_is_right_at_model_sizes),
                                TEST(MODE_HUGE, embedding_is_right_on_huge_tensors),
                                {0}};
