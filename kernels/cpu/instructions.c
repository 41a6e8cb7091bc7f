#include "kernels/cpu/instructions.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cpu/amx_permission.h"

/* The names with "core" are oneDNN's for the same classes. */
static const struct {
    const char *name;
    CpuIsa isa;
} LIMITS[] = {
    {"baseline", CPU_ISA_BASELINE},  {"avx2", CPU_ISA_AVX2},
    {"avx512_core", CPU_ISA_AVX512}, {"avx512_core_bf16", CPU_ISA_AVX512_BF16},
    {"avx512", CPU_ISA_ALL},
};

static Status read_limit(CpuIsa *limit) {
    const char *name = getenv("TESSERA_MAX_CPU_ISA");
    *limit = CPU_ISA_ALL;
    if (!name || !*name)
        return OK;
    for (int i = 0; i < COUNT_OF(LIMITS); i++)
        if (strcmp(name, LIMITS[i].name) == 0) {
            *limit = LIMITS[i].isa;
            return OK;
        }
    return fail(ERROR_INPUT,
                "TESSERA_MAX_CPU_ISA is '%s'; use baseline, avx2, avx512_core, avx512_core_bf16 or "
                "avx512",
                name);
}

#ifdef __x86_64__
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static void choose_for_x86(CpuInstructions *chosen) {
    const CpuIsa limit = chosen->limit;
    if (limit >= CPU_ISA_AVX512 && has_avx512())
        *chosen = (CpuInstructions){.vectors = CPU_ISA_AVX512,
                                    .title = "AVX-512",
                                    .kernels = &cpu_kernels_avx512,
                                    .gemms = &cpu_gemms_avx512};
    else if (limit >= CPU_ISA_AVX2 && has_avx2())
        *chosen = (CpuInstructions){.vectors = CPU_ISA_AVX2,
                                    .title = "AVX2",
                                    .kernels = &cpu_kernels_avx2,
                                    .gemms = &cpu_gemms_avx2};
    chosen->limit = limit;
    if (chosen->vectors >= CPU_ISA_AVX2) {
        chosen->f16_kernels = &cpu_kernels_avx2_f16;
        chosen->f16_gemms = &cpu_gemms_avx2_f16;
    }
    if (limit >= CPU_ISA_AVX512_BF16 && cpu_gemms_paired_suit())
        chosen->paired = &cpu_gemms_paired;
    if (limit == CPU_ISA_ALL && amx_acquire())
        chosen->amx = &cpu_attention_amx;
    chosen->slow_bf16_vectors =
        limit == CPU_ISA_ALL && __builtin_cpu_is("intel") && !__builtin_cpu_is("cooperlake");
}
#endif

Status cpu_instructions_choose(CpuInstructions *chosen) {
    *chosen = (CpuInstructions){.vectors = CPU_ISA_BASELINE,
                                .title = "baseline vectors",
                                .kernels = &cpu_kernels_baseline,
                                .gemms = &cpu_gemms_baseline,
                                .f16_kernels = &cpu_kernels_baseline_f16,
                                .f16_gemms = &cpu_gemms_baseline_f16};
    TRY(read_limit(&chosen->limit));
#ifdef __x86_64__
    choose_for_x86(chosen);
#endif
    return OK;
}
