/* Which builds of the CPU's kernels run: the best that the processor has, up to the class of
 * processor that TESSERA_MAX_CPU_ISA names. */
#pragma once

#include "base/error.h"
#include "kernels/cpu/kernels.h"

/* Classes of processor, each with the instructions of those before it. */
typedef enum {
    CPU_ISA_BASELINE,
    CPU_ISA_AVX2,
    CPU_ISA_AVX512,
    CPU_ISA_AVX512_BF16,
    CPU_ISA_ALL, /* AMX too */
} CpuIsa;

typedef struct {
    CpuIsa limit;
    CpuIsa vectors; /* of `kernels` and `gemms`: baseline, AVX2 or AVX-512 */
    const char *title;
    const CpuKernels *kernels;
    const CpuGemms *gemms;
    const CpuKernels *f16_kernels; /* these two with AVX2 at most */
    const CpuGemms *f16_gemms;
    const CpuGemms *paired;  /* for bf16, or NULL */
    const CpuAttention *amx; /* likewise */
    /* From Sapphire Rapids on, Intel's vectors multiply bf16 at half the rate of fp32. Under a
     * limit the processor stands for an older one. */
    bool slow_bf16_vectors;
} CpuInstructions;

/* If the variable names no class, it fails and leaves the baseline in `chosen`. */
Status cpu_instructions_choose(CpuInstructions *chosen);

static inline const CpuKernels *cpu_kernels_for(const CpuInstructions *set, DType dtype) {
    return dtype == DTYPE_F16 ? set->f16_kernels : set->kernels;
}

static inline const CpuGemms *cpu_gemms_for(const CpuInstructions *set, DType dtype) {
    if (dtype == DTYPE_F16)
        return set->f16_gemms;
    return dtype == DTYPE_BF16 && set->paired ? set->paired : set->gemms;
}

static inline const CpuAttention *cpu_attention_for(const CpuInstructions *set, DType dtype) {
    return dtype == DTYPE_BF16 && set->amx ? set->amx : &cpu_gemms_for(set, dtype)->attention;
}
