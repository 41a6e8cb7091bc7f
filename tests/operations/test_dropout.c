#include "tests/operations/harness.h"

typedef struct {
    int64_t tokens, width, seq_len, first;
    float rate;
    bool in_place;
    int64_t gap, first_column; /* the gap lies between rows */
    float more_gain;           /* than 1 */
    bool accumulate;
} Case;

/* The reference is given each token's place in the global batch. */
static void check_dropout(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const MaskPlace place = {99, 4, .sequence_step = 3}, whole = {99, .sequence_step = 1};
    const int64_t stride = size->width + size->gap;
    const float gain = 1 + size->more_gain;
    Buffer *in = buffer_random("in", dtype, size->tokens * stride, 1, 1);
    Buffer *out = size->in_place     ? in
                  : size->accumulate ? buffer_random("out", dtype, in->count, 1, 1)
                                     : buffer_new("out", dtype, in->count, 1);
    for (int64_t i = 0; i < in->count; i++) {
        int64_t token = size->first + i / stride, column = i % stride;
        uint64_t key = mask_row_key(mask_head_key(&whole, 4 + 3 * (token / size->seq_len), 0),
                                    token % size->seq_len);
        bool kept = mask_factor(mask_rate(size->rate), key, size->first_column + column) != 0;
        double value = kept ? in->values[i] * gain / (1.0 - size->rate) : 0;
        double old = size->accumulate ? out->values[i] : 0;
        if (column < size->width)
            expect(out, i, old + value, sum_slack(1 + size->accumulate, fabs(old) + fabs(value)));
    }
    run(queue_dropout, &(Dropout){dtype, size->tokens, size->width, stride, size->seq_len,
                                  size->first, size->first_column, size->rate, gain, place,
                                  in->data, out->data, size->accumulate});
}

static void dropout_follows_the_place_in_the_global_batch(void **state) {
    (void)state;
    static const Case cases[] = {
        {1, 1, 1, 0, 0.5f, false, 0, 0, 0, false},      {11, 13, 4, 6, 0.1f, true, 0, 0, 0, false},
        {70, 264, 32, 0, 0.9f, false, 0, 0, 0, false},  {3, 64, 5, 1, 0, true, 0, 0, 0, false},
        {9, 24, 3, 0, 0, true, 0, 0, 1.7f, false},      {12, 37, 4, 0, 0.3f, false, 3, 51, 0, true},
        {12, 64, 4, 4, 0.3f, false, 8, 64, -0.5f, true}};
    CHECK_CASES(check_dropout, cases, PLACE_BOTH);
}

/* Whether the element with these coordinates is dropped: key, sequence, head, position, column. */
static bool is_dropped(float rate, const int64_t at[5]) {
    MaskPlace place = {(uint64_t)at[0], .sequence_step = 1};
    return mask_factor(mask_rate(rate), mask_row_key(mask_head_key(&place, at[1], at[2]), at[3]),
                       at[4]) == 0;
}

static void require_share(int64_t count, int64_t draws, double chance) {
    if (fabs((double)count - (double)draws * chance) >
        5 * sqrt((double)draws * chance * (1 - chance)))
        case_fail("%lld of %lld, where the chance is %g", (long long)count, (long long)draws,
                  chance);
}

static void dropout_masks_have_the_rate_and_are_independent_along_every_axis(void **state) {
    (void)state;
    enum { DRAWS = 1 << 17 };
    const float rates[] = {0.1f, 0.5f};
    for (int trial = 0; trial < 5 * COUNT_OF(rates); trial++) {
        const float rate = rates[trial / 5];
        int64_t dropped = 0, both = 0;
        for (int64_t i = 0; i < DRAWS; i++) {
            int64_t at[5] = {i >> 15, i >> 13 & 3, i >> 11 & 3, i >> 7 & 15, i & 127};
            at[trial % 5] *= 2;
            bool first = is_dropped(rate, at);
            at[trial % 5]++;
            dropped += first;
            both += first && is_dropped(rate, at);
        }
        require_share(dropped, DRAWS, rate);
        require_share(both, DRAWS, rate * rate);
    }
}

static void dropout_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{4096, 768, 1024, 2048, 0.1f, true, 0, 0, 0, false}};
    CHECK_CASES(check_dropout, cases, PLACE_ALIGNED);
}

const Test dropout_tests[] = {
    TEST(MODE_SMALL, dropout_follows_the_place_in_the_global_batch),
    TEST(MODE_SMALL, dropout_masks_have_the_rate_and_are_independent_along_every_axis),
    TEST(MODE_LARGE, dropout_is_right_at_model_sizes),
    {0}};
