#include "kernels/cpu/gemm/declarations.h"
#include "kernels/cpu/gemm/words.h"
#include "kernels/cpu/kernels.h"

const CpuGemms VARIANT(gemms) = {
    .matmul_scratch_bytes = VARIANT(matmul_scratch_bytes),
    .attention_scratch_bytes = VARIANT(attention_scratch_bytes),
    .matmul = VARIANT(matmul),
    .grouped_matmul = VARIANT(grouped_matmul),
    .attention_forward = VARIANT(attention_forward),
    .attention_backward = VARIANT(attention_backward),
    .delta_scratch_bytes = VARIANT(delta_scratch_bytes),
    .delta_rule_forward = VARIANT(delta_rule_forward),
    .delta_rule_backward = VARIANT(delta_rule_backward),
};

#if PAIRED
bool cpu_gemms_paired_suit(void) {
    return bf16_instructions_suit();
}
#endif
