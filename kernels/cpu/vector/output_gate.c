#include "kernels/cpu/vector/declarations.h"

void VARIANT(output_gate_forward)(const OutputGate *op) {
    const DType dtype = op->dtype;
    const int64_t width = op->width;
#pragma omp parallel for if (op->tokens * width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++)
        for (int64_t i = 0; i < width; i += LANES) {
            Floats gate = load_some(dtype, op->gate, t * op->gate_stride + i, width - i);
            Floats x = load_some(dtype, op->x, t * width + i, width - i) * sigmoid(gate);
            store_some(dtype, op->out, t * width + i, width - i, op->silu ? x * gate : x);
        }
}

void VARIANT(output_gate_backward)(const OutputGate *op) {
    const DType dtype = op->dtype;
    const int64_t width = op->width;
#pragma omp parallel for if (op->tokens * width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++)
        for (int64_t i = 0; i < width; i += LANES) {
            const int64_t at = t * width + i, gate_at = t * op->gate_stride + i, left = width - i;
            Floats gate = load_some(dtype, op->gate, gate_at, left), s = sigmoid(gate);
            Floats scaled = load_some(dtype, op->d_x, at, left) * s;
            Floats slope = op->silu ? 1.0f + gate * (1.0f - s) : 1.0f - s;
            store_some(dtype, op->d_gate, gate_at, left,
                       scaled * load_some(dtype, op->x, at, left) * slope);
            store_some(dtype, op->d_x, at, left, op->silu ? scaled * gate : scaled);
        }
}
