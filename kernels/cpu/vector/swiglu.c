#include "kernels/cpu/vector/declarations.h"
#include "kernels/cpu/vector/gelu.h"

typedef struct {
    Floats gate, up;
} Gradients;

INLINE Gate gelu_gate(GateKind kind, Floats gate) {
    return kind == GATE_GELU_TANH ? tanh_gate(gate) : normal_gate(gate);
}

INLINE Floats activate(GateKind kind, Floats gate, Floats up) {
    return gate * (kind == GATE_SILU ? sigmoid(gate) : gelu_gate(kind, gate).value) * up;
}

INLINE Gradients differentiate(GateKind kind, Floats gate, Floats up, Floats d_out) {
    if (kind == GATE_SILU) {
        Floats s = sigmoid(gate), scaled = d_out * s;
        return (Gradients){scaled * up * (1.0f + gate * (1.0f - s)), scaled * gate};
    }
    Gate phi = gelu_gate(kind, gate);
    return (Gradients){d_out * up * (phi.value + gate * phi.slope), d_out * gate * phi.value};
}

void VARIANT(swiglu_forward)(const Swiglu *op) {
    const DType dtype = op->dtype;
    const GateKind kind = op->gate;
    const int64_t width = op->width;
#pragma omp parallel for if (op->tokens * width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const void *in = dtype_at(dtype, op->gate_up, 2 * t * width);
        void *out = dtype_at(dtype, op->out, t * width);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats gate = load_some(dtype, in, i, width - i);
            Floats up = load_some(dtype, in, width + i, width - i);
            store_some(dtype, out, i, width - i, activate(kind, gate, up));
        }
    }
}

void VARIANT(swiglu_backward)(const Swiglu *op) {
    const DType dtype = op->dtype;
    const GateKind kind = op->gate;
    const int64_t width = op->width;
#pragma omp parallel for if (op->tokens * width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const void *in = dtype_at(dtype, op->gate_up, 2 * t * width);
        const void *d_out = dtype_at(dtype, op->d_out, t * width);
        void *d_in = dtype_at(dtype, op->d_gate_up, 2 * t * width);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats gate = load_some(dtype, in, i, width - i);
            Floats up = load_some(dtype, in, width + i, width - i);
            Gradients d = differentiate(kind, gate, up, load_some(dtype, d_out, i, width - i));
            store_some(dtype, d_in, i, width - i, d.gate);
            store_some(dtype, d_in, width + i, width - i, d.up);
        }
    }
}
