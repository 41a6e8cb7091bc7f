/* The real cuBLASLt loads, with every function that the back end uses. That needs no GPU. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail

#include "kernels/cuda/cublaslt.h"

static void the_library_that_loads_is_of_the_headers_major_version(void **state) {
    (void)state;
    assert_int_equal(cublaslt_load(), OK);
    assert_int_equal(blas.cublasLtGetVersion() / 10000, CUBLAS_VER_MAJOR);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_library_that_loads_is_of_the_headers_major_version)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
