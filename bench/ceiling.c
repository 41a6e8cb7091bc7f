/* The GFLOP/s of multiply-adds on registers alone, on all cores: what no matmul can pass. It takes
 * the fastest vector instruction for bf16 operands, and leaves matrix units out. */
#include <omp.h>
#include <stdio.h>

enum { CHAINS = 14, TURNS = 10000000, TRIES = 100 };

/* Independent sums, each given to `instruction` with two more registers, which hold zeros. */
#define LOOP(name, set, bytes, instruction)                                                        \
    static __attribute__((target(set))) void name(void) {                                          \
        typedef float Vector __attribute__((vector_size(bytes)));                                  \
        Vector sums[CHAINS] = {0}, x = {0};                                                        \
        for (int turn = 0; turn < TURNS; turn++) {                                                 \
            _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++) __asm__ volatile(            \
                instruction " %1, %1, %0" : "+v"(sums[i]) : "v"(x));                               \
        }                                                                                          \
    }

LOOP(avx2, "avx2,fma", 32, "vfmadd231ps")
LOOP(avx512, "avx512f", 64, "vfmadd231ps")
LOOP(avx512_bf16, "avx512f", 64, "vdpbf16ps")

/* The tries last seconds, since the system may start two threads on one core. */
static double best_rate(void (*loop)(void), int flops) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        double start = omp_get_wtime();
#pragma omp parallel
        loop();
        double rate =
            1e-9 * TURNS * CHAINS * flops * omp_get_max_threads() / (omp_get_wtime() - start);
        best = rate > best ? rate : best;
    }
    return best;
}

int main(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
        fputs("this processor has no AVX2\n", stderr);
        return 1;
    }
    double plain = __builtin_cpu_supports("avx512f") ? best_rate(avx512, 32) : best_rate(avx2, 16);
    double paired = __builtin_cpu_supports("avx512bf16") ? best_rate(avx512_bf16, 64) : 0;
    printf("%.0f\n", plain > paired ? plain : paired);
    return 0;
}
