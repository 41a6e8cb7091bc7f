/* The functions behind the CpuGemms table. */
#pragma once

#include "kernels/cpu/vector/vector.h"
#include "kernels/operations/delta.h"
#include "kernels/operations/grouped_matmul.h"

int64_t VARIANT(matmul_scratch_bytes)(int threads);
int64_t VARIANT(attention_scratch_bytes)(const AttentionShape *shape, int threads);
int64_t VARIANT(delta_scratch_bytes)(const DeltaShape *shape, bool backward, int threads);

void VARIANT(matmul)(const Matmul *op, void *scratch);
void VARIANT(grouped_matmul)(const GroupedMatmul *op, void *scratch);
void VARIANT(attention_forward)(const Attention *op, void *scratch);
void VARIANT(attention_backward)(const Attention *op, void *scratch);
void VARIANT(delta_rule_forward)(const DeltaRule *op, void *scratch);
void VARIANT(delta_rule_backward)(const DeltaRule *op, void *scratch);
