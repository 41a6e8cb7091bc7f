#include "tests/operations/harness.h"

/* Elements `first` on, of some columns of a matrix. */
typedef struct {
    int bits;
    int64_t first, count, columns, first_column, group;
    bool masked, in_place;
} Case;

static int64_t row_groups(const Case *size) {
    return divide_up(size->first_column + size->columns, size->group) + 1;
}

static int64_t entries(const Case *size) {
    return divide_up(size->first + size->count, size->columns) * row_groups(size);
}

static int64_t entry_of(const Case *size, int64_t i) {
    int64_t at = size->first + i;
    return at / size->columns * row_groups(size) +
           (size->first_column + at % size->columns) / size->group;
}

/* The first group is zeros, and the last element NaN. Others are ties, where they can be. */
static Buffer *make_input(const Case *size, DType dtype) {
    Buffer *in = buffer_random("in", dtype, size->count, huge_repeats(size->count), 1);
    for (int64_t i = 0; i < size->count; i++)
        if (entry_of(size, i) == entry_of(size, 0))
            buffer_set(in, i, 0);
        else if (i % 3 == 0)
            buffer_set(in, i, i % 2 ? 1 : ldexp((double)(i % 7) - 2.5, 1 - size->bits) / 2);
    buffer_set(in, size->count - 1, NAN);
    return in;
}

static double *own_amaxes(const Case *size, const Buffer *in) {
    double *amaxes = case_doubles(entries(size));
    for (int64_t i = 0; i < size->count; i++)
        amaxes[entry_of(size, i)] = fmax(amaxes[entry_of(size, i)], fabs(in->values[i]));
    return amaxes;
}

static double rounded(DType dtype, int bits, double amax, double value) {
    double levels = ldexp(1, bits - 1), scale = round_to(dtype, amax / levels);
    if (isnan(value) || scale == 0)
        return value * 0;
    double code = nearbyint(round_to(DTYPE_F32, value / scale));
    return round_to(dtype, fmin(fmax(code, -levels), levels - 1) * scale);
}

static Compress make_op(const Case *size, const Buffer *in) {
    return (Compress){.dtype = in->dtype,
                      .bits = size->bits,
                      .first = size->first,
                      .count = size->count * in->repeats,
                      .columns = size->columns,
                      .first_column = size->first_column,
                      .group = size->group,
                      .in = in->data,
                      .row_groups = row_groups(size)};
}

static void check_values(const Case *size, Buffer *in, const double *amaxes, float *shared) {
    Buffer *out = size->in_place ? in : buffer_new("out", in->dtype, in->count, in->repeats);
    Buffer *mask = buffer_new("mask", DTYPE_BF16, in->count, in->repeats);
    for (int64_t i = 0; i < size->count; i++) {
        buffer_set(mask, i, !size->masked || case_random() < 0.6);
        double value =
            size->bits ? rounded(in->dtype, size->bits, amaxes[entry_of(size, i)], in->values[i])
                       : in->values[i];
        expect(out, i, mask->values[i] ? value : 0, 0);
    }
    Compress op = make_op(size, in);
    op.mask = size->masked ? mask->data : NULL;
    op.out = out->data;
    op.amaxes = shared;
    run(queue_compress, &op);
}

static void check_own_groups(const void *parameters, DType dtype) {
    Buffer *in = make_input(parameters, dtype);
    check_values(parameters, in, own_amaxes(parameters, in), NULL);
}

/* Other holders then raise some of the amaxes. */
static void check_shared_groups(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Buffer *in = make_input(size, dtype);
    Buffer *amaxes = buffer_random("amaxes", DTYPE_F32, entries(size), 1, 1);
    const double *own = own_amaxes(size, in);
    for (int64_t i = 0; i < size->count; i++)
        expect(amaxes, entry_of(size, i), own[entry_of(size, i)], 0);
    Compress op = make_op(size, in);
    op.amaxes = amaxes->data;
    run(queue_group_amax, &op);
    for (int64_t i = 1; i < amaxes->count; i += 2)
        buffer_set(amaxes, i, 1.75);
    check_values(size, in, amaxes->values, amaxes->data);
}

static void compress_rounds_each_group_and_then_masks(void **state) {
    (void)state;
    static const Case cases[] = {
        {4, 64, 416, 96, 32, 32, true, false}, {8, 0, 5 * 4104, 4104, 0, 4104, false, false},
        {2, 0, 1, 1, 0, 1, false, false},      {3, 0, 77, 11, 0, 11, false, true},
        {0, 5, 300, 131, 0, 131, true, true},  {4, 0, 20480, 256, 0, 128, true, false}};
    CHECK_CASES(check_own_groups, cases, PLACE_BOTH);
}

static void compress_takes_groups_that_others_have_a_part_of(void **state) {
    (void)state;
    static const Case cases[] = {{4, 53, 301, 48, 48, 32, true, false},
                                 {8, 100, 900, 170, 170, 510, false, false},
                                 {5, 3, 2, 8, 16, 64, false, false}};
    CHECK_CASES(check_shared_groups, cases, PLACE_BOTH);
}

static void compress_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{4, 0, 13 * 1024, 1024, 0, 128, true, true}};
    CHECK_CASES(check_own_groups, cases, PLACE_ALIGNED);
}

const Test compress_tests[] = {TEST(MODE_SMALL, compress_rounds_each_group_and_then_masks),
                               TEST(MODE_SMALL, compress_takes_groups_that_others_have_a_part_of),
                               TEST(MODE_HUGE, compress_is_right_on_huge_tensors),
                               {0}};
