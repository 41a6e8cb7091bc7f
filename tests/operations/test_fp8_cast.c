/* The casts to FP8. tests/base/test_fp8.c holds the host's rounding, which they are compared with.
 */
#include "tests/operations/harness.h"

static double scale_for(DType fp8_dtype, double amax) {
    if (!isfinite(amax))
        return NAN;
    double scale = 0x1p100;
    while (scale * fmax(amax, 1e-12) > (fp8_dtype == DTYPE_E4M3 ? 448 : 57344))
        scale /= 2;
    return scale;
}

typedef enum { BOTH, ONLY_PLAIN, ONLY_TRANSPOSED } Copies;

typedef struct {
    int64_t rows, columns, gap;
    Copies copies;
    double amax; /* as given; the values reach to about it */
} Case;

typedef struct {
    Buffer *in, *out, *transposed, *inverse_scale;
    Fp8Cast op;
} Operands;

static Operands make_operands(const Case *size, DType dtype, DType fp8_dtype) {
    const int64_t rows = size->rows, columns = size->columns, stride = columns + size->gap;
    Operands o = {.in = buffer_matrix("in", dtype, rows, columns, stride, 1)};
    o.out = buffer_new("out", fp8_dtype, rows * round_up(columns, 16), 1);
    o.transposed = buffer_new("transposed", fp8_dtype, columns * round_up(rows, 16), 1);
    o.inverse_scale = buffer_new("inverse_scale", DTYPE_F32, 1, 1);
    o.op = (Fp8Cast){.dtype = dtype,
                     .fp8_dtype = fp8_dtype,
                     .rows = rows,
                     .columns = columns,
                     .stride = stride,
                     .in = o.in->data,
                     .amax = buffer_scalar("amax", size->amax)->data,
                     .out = size->copies == ONLY_TRANSPOSED ? NULL : o.out->data,
                     .transposed = size->copies == ONLY_PLAIN ? NULL : o.transposed->data,
                     .inverse_scale = o.inverse_scale->data};
    return o;
}

static void expect_casts(const Operands *o, double scale) {
    const Fp8Cast *op = &o->op;
    const int64_t height = round_up(op->rows, 16), width = round_up(op->columns, 16);
    for (int64_t row = 0; row < height; row++)
        for (int64_t column = 0; column < width; column++) {
            const bool inside = row < op->rows && column < op->columns;
            const double value = inside ? o->in->values[row * op->stride + column] * scale : 0;
            if (op->out && row < op->rows)
                expect(o->out, row * width + column, value, 0);
            if (op->transposed && column < op->columns)
                expect(o->transposed, column * height + row, value, 0);
        }
    if (!dtype_is_fp8(op->dtype))
        expect(o->inverse_scale, 0, 1 / scale, 0);
}

/* The values spread over 24 octaves, so that some are subnormal in FP8 and some vanish. */
static void check_cast(const void *parameters, DType dtype) {
    const Case *size = parameters;
    for (DType fp8_dtype = DTYPE_E4M3; fp8_dtype <= DTYPE_E5M2; fp8_dtype++) {
        Operands o = make_operands(size, dtype, fp8_dtype);
        for (int64_t i = 0; i < o.in->count; i++)
            if (i % o.op.stride < size->columns)
                buffer_set(o.in, i, ldexp(o.in->values[i] * size->amax, -(int)(i % 5 * 6)));
        expect_casts(&o, scale_for(fp8_dtype, size->amax));
        run(queue_fp8_cast, &o.op);
        buffers_free();
    }
}

static void check_codes(const void *size, DType dtype) {
    const DType fp8_dtype = dtype == DTYPE_F32 ? DTYPE_E4M3 : DTYPE_E5M2;
    Operands o = make_operands(size, fp8_dtype, fp8_dtype);
    o.op.amax = o.op.inverse_scale = NULL;
    expect_casts(&o, 1);
    run(queue_fp8_cast, &o.op);
}

static const Case awkward_cases[] = {{133, 150, 3, BOTH, 3},
                                     {1, 1, 0, BOTH, 448},
                                     {16, 32, 0, BOTH, 449},
                                     {70, 17, 0, ONLY_PLAIN, 1e-9},
                                     {5, 270, 2, ONLY_TRANSPOSED, 3e38},
                                     {9, 7, 1, BOTH, 0}};

static void fp8_cast_scales_pads_and_transposes(void **state) {
    (void)state;
    CHECK_CASES_WITHOUT_F16(check_cast, awkward_cases, PLACE_BOTH);
}

static void fp8_cast_only_pads_and_transposes_codes(void **state) {
    (void)state;
    CHECK_CASES_WITHOUT_F16(check_codes, awkward_cases, PLACE_BOTH);
}

static void fp8_cast_rounds_every_bf16_as_the_host_does(void **state) {
    (void)state;
    for (DType fp8_dtype = DTYPE_E4M3; fp8_dtype <= DTYPE_E5M2; fp8_dtype++) {
        Operands o =
            make_operands(&(Case){256, 256, 0, BOTH, fp8_max(fp8_dtype)}, DTYPE_BF16, fp8_dtype);
        for (int64_t i = 0; i < o.in->count; i++)
            buffer_set(o.in, i, bf16_to_float((Bf16)i));
        expect_casts(&o, 1);
        run(queue_fp8_cast, &o.op);
        buffers_free();
    }
}

typedef struct {
    Amax amax;
    Fp8Cast cast;
    Matmul matmul;
} Chain;

static void queue_chain(const void *op) {
    const Chain *chain = op;
    queue_amax(&chain->amax);
    queue_fp8_cast(&chain->cast);
    queue_matmul(&chain->matmul);
}

/* Even where the other operand is all zeros. */
static void check_overflow(const void *parameters, DType dtype) {
    enum { SIDE = 16, COUNT = SIDE * SIDE };
    Operands o = make_operands(&(Case){SIDE, SIDE, 0, ONLY_PLAIN, 0}, dtype, DTYPE_E5M2);
    Buffer *amax = buffer_scalar("amax", 0), *b = buffer_random("b", DTYPE_E4M3, COUNT, 1, 0);
    Buffer *c = buffer_new("c", dtype, COUNT, 1);
    const double bad = *(const double *)parameters;
    buffer_set(o.in, COUNT / 3, bad);
    o.op.amax = amax->data;
    const Chain chain = {{dtype, SIDE, SIDE, SIDE, o.in->data, amax->data},
                         o.op,
                         {.m = SIDE,
                          .n = SIDE,
                          .k = SIDE,
                          .a = {o.out->data, DTYPE_E5M2, SIDE, false, o.inverse_scale->data},
                          .b = {b->data, DTYPE_E4M3, SIDE, true, NULL},
                          .c = c->data,
                          .c_dtype = dtype,
                          .c_stride = SIDE}};
    expect(amax, 0, fabs(bad), 0);
    expect_casts(&o, NAN);
    for (int64_t i = 0; i < COUNT; i++)
        expect(c, i, NAN, 0);
    run(queue_chain, &chain);
}

static void fp8_cast_passes_what_is_not_finite_on_to_the_matmul(void **state) {
    (void)state;
    static const double cases[] = {INFINITY, -INFINITY, NAN};
    harness_prepare_fp8();
    CHECK_CASES_WITHOUT_F16(check_overflow, cases, PLACE_ALIGNED);
}

enum { PARTS = 3, SLOTS = 5, OWN_PART = 1 };

typedef struct {
    int64_t piece_count, counts[FP8_MAX_PIECES];
} Pieces;

/* The pieces lie end to end, and take the slots in turn. Each slot has values of its own size, and
 * another part holds its largest amax, or this one does. */
static void check_pieces(const void *parameters, DType dtype) {
    const Pieces *size = parameters;
    const DType fp8_dtype = size->piece_count % 2 ? DTYPE_E4M3 : DTYPE_E5M2;
    int64_t firsts[FP8_MAX_PIECES + 1] = {0};
    for (int64_t i = 0; i < size->piece_count; i++)
        firsts[i + 1] = firsts[i] + size->counts[i];
    Buffer *in = buffer_random("in", dtype, firsts[size->piece_count], 1, 1);
    Buffer *out = buffer_new("out", fp8_dtype, in->count, 1);
    Buffer *amaxes = buffer_new("amaxes", DTYPE_F32, PARTS * SLOTS, 1);
    for (int64_t i = 0; i < amaxes->count; i++)
        buffer_set(amaxes, i, 0);
    Buffer *inverse_scales = buffer_new("inverse_scales", DTYPE_F32, SLOTS, 1);
    Fp8Pieces op = {.dtype = dtype,
                    .fp8_dtype = fp8_dtype,
                    .piece_count = size->piece_count,
                    .amaxes = (float *)amaxes->data + OWN_PART * SLOTS,
                    .parts = PARTS,
                    .part_stride = SLOTS,
                    .inverse_scales = inverse_scales->data};
    double largest[SLOTS] = {0};
    for (int64_t piece = 0; piece < size->piece_count; piece++) {
        const int64_t slot = op.slots[piece] = (piece + 1) % SLOTS;
        op.counts[piece] = size->counts[piece];
        op.in[piece] = dtype_at(dtype, in->data, firsts[piece]);
        op.out[piece] = (Fp8 *)out->data + firsts[piece];
        for (int64_t i = firsts[piece]; i < firsts[piece + 1]; i++) {
            buffer_set(in, i, ldexp(in->values[i], 3 * (int)slot));
            largest[slot] = fmax(largest[slot], fabs(in->values[i]));
        }
        expect(amaxes, OWN_PART * SLOTS + slot, largest[slot], 0);
    }
    run(queue_pieces_amax, &op);

    op.amaxes = amaxes->data;
    for (int64_t slot = 0; slot < SLOTS; slot++)
        if (slot % PARTS != OWN_PART)
            buffer_set(amaxes, slot % PARTS * SLOTS + slot,
                       largest[slot] = ldexp(5, 3 * (int)slot));
    for (int64_t piece = 0; piece < size->piece_count; piece++) {
        const double scale = scale_for(fp8_dtype, largest[op.slots[piece]]);
        expect(inverse_scales, op.slots[piece], 1 / scale, 0);
        for (int64_t i = firsts[piece]; i < firsts[piece + 1]; i++)
            expect(out, i, in->values[i] * scale, 0);
    }
    run(queue_pieces_cast, &op);
}

static void fp8_pieces_share_their_tensors_scale_over_ranks(void **state) {
    (void)state;
    static const Pieces cases[] = {
        {7, {37, 0, 20011, 16, 3, 64, 5}},
        {1, {1}},
        {FP8_MAX_PIECES, {32, 32, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 15, 17}}};
    CHECK_CASES_WITHOUT_F16(check_pieces, cases, PLACE_EACH);
}

static void fp8_cast_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{509, 1536, 0, BOTH, 20}};
    static const Pieces pieces[] = {{3, {1536 * 512, 1536 * 64 + 3, 1536 * 64}}};
    CHECK_CASES_WITHOUT_F16(check_cast, cases, PLACE_ALIGNED);
    CHECK_CASES_WITHOUT_F16(check_codes, cases, PLACE_ALIGNED);
    CHECK_CASES_WITHOUT_F16(check_pieces, pieces, PLACE_ALIGNED);
}

/* Each row has one value, so that the transposed copy repeats too. */
static void fp8_cast_is_right_on_huge_tensors(void **state) {
    (void)state;
    enum { ROWS = 48, COLUMNS = 1040, COUNT = ROWS * COLUMNS, SCALE = 256 };
    const int64_t repeats = huge_repeats(COUNT);
    Buffer *in = buffer_random("in", DTYPE_BF16, COUNT, repeats, 1);
    Buffer *out = buffer_new("out", DTYPE_E4M3, COUNT, repeats);
    Buffer *transposed = buffer_new("transposed", DTYPE_E4M3, ROWS, repeats * COLUMNS);
    Buffer *amax = buffer_scalar("amax", 1), *inverse_scale = buffer_scalar("inverse_scale", 0);
    for (int64_t i = 0; i < COUNT; i++) {
        buffer_set(in, i, in->values[i - i % COLUMNS]);
        expect(out, i, in->values[i] * SCALE, 0);
        expect(transposed, i / COLUMNS, in->values[i] * SCALE, 0);
    }
    expect(inverse_scale, 0, 1.0 / SCALE, 0);
    run(queue_fp8_cast,
        &(Fp8Cast){DTYPE_BF16, DTYPE_E4M3, ROWS * repeats, COLUMNS, COLUMNS, in->data, amax->data,
                   out->data, transposed->data, inverse_scale->data});

    for (int64_t i = 0; i < COUNT; i++) {
        buffer_set(out, i, NAN);
        expect(out, i, in->values[i] * SCALE, 0);
    }
    run(queue_pieces_cast, &(Fp8Pieces){.dtype = DTYPE_BF16,
                                        .fp8_dtype = DTYPE_E4M3,
                                        .piece_count = 1,
                                        .counts = {COUNT * repeats},
                                        .in = {in->data},
                                        .amaxes = amax->data,
                                        .parts = 1,
                                        .out = {out->data},
                                        .inverse_scales = inverse_scale->data});
}

const Test fp8_cast_tests[] = {
    TEST(MODE_SMALL, fp8_cast_scales_pads_and_transposes),
    TEST(MODE_SMALL, fp8_cast_only_pads_and_transposes_codes),
    TEST(MODE_SMALL, fp8_cast_rounds_every_bf16_as_the_host_does),
    TEST(MODE_SMALL, fp8_cast_passes_what_is_not_finite_on_to_the_matmul),
    TEST(MODE_SMALL, fp8_pieces_share_their_tensors_scale_over_ranks),
    TEST(MODE_LARGE, fp8_cast_is_right_at_model_sizes),
    TEST(MODE_HUGE, fp8_cast_is_right_on_huge_tensors),
    {0}};
