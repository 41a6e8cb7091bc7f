#include "tests/operations/harness.h"

typedef struct {
    int64_t tokens, heads, plain, rotary, value;
    int64_t gap; /* between the rows of q, and of the shared key */
    bool interleaved;
} Case;

typedef struct {
    Buffer *q, *kv, *shared_key, *qkv;
    LatentHeads op;
} Operands;

static Operands make_operands(const Case *size, DType dtype) {
    const int64_t queries = size->heads * (size->plain + size->rotary), tokens = size->tokens;
    const int64_t q_stride = queries + size->gap, key_stride = size->rotary + size->gap;
    const int64_t row = 2 * queries + size->heads * size->value;
    const int64_t repeats = huge_repeats(tokens * row);
    Operands o;
    o.q = buffer_matrix("q", dtype, tokens, queries, q_stride, repeats);
    o.kv =
        buffer_random("kv", dtype, tokens * size->heads * (size->plain + size->value), repeats, 1);
    o.shared_key = buffer_matrix("shared_key", dtype, tokens, size->rotary, key_stride, repeats);
    o.qkv = buffer_random("qkv", dtype, tokens * row, repeats, 1);
    o.op = (LatentHeads){.dtype = dtype,
                         .tokens = tokens * repeats,
                         .heads = size->heads,
                         .plain_size = size->plain,
                         .rotary_size = size->rotary,
                         .value_size = size->value,
                         .interleaved = size->interleaved,
                         .q_stride = q_stride,
                         .key_stride = key_stride,
                         .q = o.q->data,
                         .kv = o.kv->data,
                         .shared_key = o.shared_key->data,
                         .qkv = o.qkv->data};
    return o;
}

typedef struct {
    Buffer *buffer;
    int64_t index;
} Element;

/* What element `column` of a token's packed row is a copy of. */
static Element source_of(const Case *size, const Operands *o, int64_t t, int64_t column) {
    const int64_t wide = size->plain + size->rotary, queries = size->heads * wide;
    const int64_t kv_head = size->plain + size->value, kv = t * size->heads * kv_head;
    if (column >= 2 * queries) {
        column -= 2 * queries;
        return (Element){o->kv,
                         kv + column / size->value * kv_head + size->plain + column % size->value};
    }
    const int64_t head = column % queries / wide, i = column % wide, half = size->rotary / 2;
    const int64_t turned = size->interleaved ? i % half * 2 + i / half : i;
    const int64_t q = t * o->op.q_stride + head * wide;
    if (column < queries)
        return (Element){o->q, q + (i < size->rotary ? size->plain + turned : i - size->rotary)};
    return i < size->rotary ? (Element){o->shared_key, t * o->op.key_stride + turned}
                            : (Element){o->kv, kv + head * kv_head + i - size->rotary};
}

static void check_forward(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const Operands o = make_operands(size, dtype);
    const int64_t row = o.qkv->count / size->tokens;
    for (int64_t i = 0; i < o.qkv->count; i++) {
        const Element source = source_of(size, &o, i / row, i % row);
        expect(o.qkv, i, source.buffer->values[source.index], 0);
    }
    run(queue_latent_heads_forward, &o.op);
}

static void check_backward(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const Operands o = make_operands(size, dtype);
    const int64_t row = o.qkv->count / size->tokens;
    double *sums = case_doubles(o.shared_key->count),
           *magnitudes = case_doubles(o.shared_key->count);
    for (int64_t i = 0; i < o.qkv->count; i++) {
        const Element source = source_of(size, &o, i / row, i % row);
        if (source.buffer != o.shared_key) {
            expect(source.buffer, source.index, o.qkv->values[i], 0);
            continue;
        }
        sums[source.index] += o.qkv->values[i];
        magnitudes[source.index] += fabs(o.qkv->values[i]);
    }
    for (int64_t i = 0; i < o.shared_key->count; i++)
        if (i % o.op.key_stride < size->rotary)
            expect(o.shared_key, i, sums[i], sum_slack(size->heads, magnitudes[i]));
    run(queue_latent_heads_backward, &o.op);
}

static void latent_heads_are_packed_and_their_gradients_taken_apart(void **state) {
    (void)state;
    static const Case cases[] = {{5, 3, 10, 6, 14, 3, true},
                                 {1, 1, 2, 2, 2, 0, true},
                                 {3, 2, 136, 34, 8, 0, false},
                                 {7, 9, 128, 64, 128, 8, true}};
    CHECK_CASES(check_forward, cases, PLACE_BOTH);
    CHECK_CASES(check_backward, cases, PLACE_BOTH);
}

static void latent_heads_are_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{7, 4, 128, 64, 128, 8, true}};
    CHECK_CASES(check_forward, cases, PLACE_ALIGNED);
    CHECK_CASES(check_backward, cases, PLACE_ALIGNED);
}

const Test latent_tests[] = {
    TEST(MODE_SMALL, latent_heads_are_packed_and_their_gradients_taken_apart),
    TEST(MODE_HUGE, latent_heads_are_right_on_huge_tensors),
    {0}};
