/* fp16's conversions against the format's definition, with no arithmetic on bits. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/dtype.h"

enum { STEPS = 1024, INFINITE_CODE = 31 * STEPS, SIGN = 0x8000 };

/* The infinite code gives the number that would follow the largest. */
static float defined_value(int code) {
    const int exponent = code / STEPS;
    const float fraction = (float)(code % STEPS) / STEPS;
    return exponent ? ldexpf(1 + fraction, exponent - 15) : ldexpf(fraction, -14);
}

static void every_number_converts_exactly_and_ties_go_to_even(void **state) {
    (void)state;
    for (int code = 0; code < INFINITE_CODE; code++) {
        const float value = defined_value(code), tie = (value + defined_value(code + 1)) / 2;
        assert_true(f16_to_float((uint16_t)code) == value);
        assert_true(f16_to_float((uint16_t)(code + SIGN)) == -value);
        assert_int_equal(f16_from_float(-value), code + SIGN);
        assert_int_equal(f16_from_float(nextafterf(tie, 0)), code);
        assert_int_equal(f16_from_float(tie), code + code % 2);
        assert_int_equal(f16_from_float(nextafterf(tie, INFINITY)), code + 1);
        assert_int_equal(f16_overflows(-tie), code + 1 == INFINITE_CODE);
    }
}

static void what_is_not_finite_stays_so(void **state) {
    (void)state;
    assert_true(dtype_round(DTYPE_F16, -1e30f) == -INFINITY);
    assert_true(dtype_round(DTYPE_F16, INFINITY) == INFINITY);
    assert_true(isnan(dtype_round(DTYPE_F16, NAN)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_number_converts_exactly_and_ties_go_to_even),
        cmocka_unit_test(what_is_not_finite_stays_so)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
