#include "tests/operations/harness.h"

enum { BLOCK_WORDS = sizeof(Nf4Block) / sizeof(float) };

typedef struct {
    int64_t blocks;
    double scale; /* the largest absmax */
} Case;

static double level_of(const Nf4Block *blocks, int64_t i) {
    static const float levels[] = NF4_LEVELS;
    int byte = blocks[i / NF4_BLOCK].codes[i % NF4_BLOCK / 2];
    return levels[i % 2 ? byte % 16 : byte / 16];
}

/* The product of two floats is exact in double precision, so there is no slack. */
static void check_dequantize(const void *parameters, DType dtype) {
    const Case *size = parameters;
    int64_t count = size->blocks * NF4_BLOCK, repeats = huge_repeats(count);
    Buffer *in = buffer_integers("blocks", size->blocks * BLOCK_WORDS, repeats);
    Buffer *out = buffer_new("out", dtype, count, repeats);
    Nf4Block *blocks = in->host;
    for (int64_t b = 0; b < size->blocks; b++) {
        /* Every third scale lies half way between two bf16 values. */
        float absmax = (float)(case_random() * size->scale);
        if (b % 3 == 1 && absmax > 0)
            absmax = (float)round_to(DTYPE_BF16, absmax) + ldexpf(1, ilogbf(absmax) - 8);
        blocks[b].absmax = absmax;
        for (int i = 0; i < NF4_BLOCK / 2; i++)
            blocks[b].codes[i] = (uint8_t)(case_random() * 256);
    }
    for (int64_t i = 0; i < count; i++)
        expect(out, i, level_of(blocks, i) * blocks[i / NF4_BLOCK].absmax, 0);
    run(queue_dequantize, &(Dequantize){dtype, count * repeats, in->data, out->data});
}

static void dequantize_rounds_each_level_times_its_scale(void **state) {
    (void)state;
    static const Case cases[] = {{131, 0.1}, {1, 1}, {5, 0}, {33, 1e30}, {2, NAN}, {2101, 0.1}};
    CHECK_CASES(check_dequantize, cases, PLACE_EACH);
}

/* The host's quantiser, against a search for the nearest level. Scaling in fp32 may tip a near tie.
 */
static void quantize_takes_the_nearest_level_and_keeps_what_dequantize_gave(void **state) {
    (void)state;
    enum { BLOCKS = 200, COUNT = BLOCKS * NF4_BLOCK };
    static const float levels[] = NF4_LEVELS;
    static float values[COUNT], rounded[COUNT];
    static Nf4Block blocks[BLOCKS], again[BLOCKS];
    for (int i = NF4_BLOCK; i < COUNT; i++)
        values[i] = ldexpf((float)(2 * case_random() - 1), i / NF4_BLOCK - BLOCKS / 2);
    nf4_quantize(values, COUNT, blocks);
    nf4_dequantize(blocks, COUNT, rounded);
    for (int i = 0; i < COUNT; i++) {
        double absmax = 0, nearest = INFINITY, level = level_of(blocks, i);
        for (int j = 0; j < NF4_BLOCK; j++)
            absmax = fmax(absmax, fabsf(values[i - i % NF4_BLOCK + j]));
        for (int code = 0; code < NF4_LEVEL_COUNT; code++)
            nearest = fmin(nearest, fabs(values[i] - levels[code] * absmax));
        assert_true(blocks[i / NF4_BLOCK].absmax == absmax && (absmax > 0 || level == 0));
        assert_true(fabs(values[i] - level * absmax) <= nearest + 8 * F32_ROUNDOFF * absmax);
        assert_true(rounded[i] == (float)(level * absmax));
    }
    nf4_quantize(rounded, COUNT, again);
    assert_memory_equal(blocks, again, sizeof blocks);

    values[3] = NAN;
    values[NF4_BLOCK + 3] = -INFINITY;
    nf4_quantize(values, COUNT, blocks);
    nf4_dequantize(blocks, COUNT, rounded);
    assert_false(isfinite(rounded[3]) || isfinite(rounded[NF4_BLOCK + 3]));
}

static void dequantize_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{1536 * 2048 / NF4_BLOCK, 0.1}};
    CHECK_CASES(check_dequantize, cases, PLACE_ALIGNED);
}

static void dequantize_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{619, 0.1}};
    CHECK_CASES(check_dequantize, cases, PLACE_ALIGNED);
}

const Test dequantize_tests[] = {
    TEST(MODE_SMALL, dequantize_rounds_each_level_times_its_scale),
    TEST(MODE_SMALL, quantize_takes_the_nearest_level_and_keeps_what_dequantize_gave),
    TEST(MODE_LARGE, dequantize_is_right_at_model_sizes),
    TEST(MODE_HUGE, dequantize_is_right_on_huge_tensors),
    {0}};
