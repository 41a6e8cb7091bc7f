/* SwiGLU. An item is one pack of a token's gates, with the matching pack of its ups. */
#include "kernels/cuda/common/threads.cuh"

template <typename T>
static __global__ void swiglu_forward(Swiglu op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t row = item / packs * op.width, column = item % packs * PACK;
        const T *gates = (const T *)op.gate_up + 2 * row;
        const Pack<T> gate = load(gates, column, op.width);
        const Pack<T> up = load(gates + op.width, column, op.width);
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = gate[i] * sigmoid(gate[i]) * up[i];
        store((T *)op.out + row, column, op.width, out);
    }
}

extern "C" void launch_swiglu_forward(cudaStream_t stream, const Swiglu *op) {
    auto kernel = op->dtype == DTYPE_F32 ? swiglu_forward<float> : swiglu_forward<Bf16>;
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

template <typename T>
static __global__ void swiglu_backward(Swiglu op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t row = item / packs * op.width, column = item % packs * PACK;
        const T *gates = (const T *)op.gate_up + 2 * row;
        const Pack<T> gate = load(gates, column, op.width);
        const Pack<T> up = load(gates + op.width, column, op.width);
        const Pack<T> d_out = load((const T *)op.d_out + row, column, op.width);
        float d_gate[PACK], d_up[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float s = sigmoid(gate[i]);
            d_gate[i] = d_out[i] * up[i] * s * (1 + gate[i] * (1 - s));
            d_up[i] = d_out[i] * gate[i] * s;
        }
        T *d_gates = (T *)op.d_gate_up + 2 * row;
        store(d_gates, column, op.width, d_gate);
        store(d_gates + op.width, column, op.width, d_up);
    }
}

extern "C" void launch_swiglu_backward(cudaStream_t stream, const Swiglu *op) {
    auto kernel = op->dtype == DTYPE_F32 ? swiglu_backward<float> : swiglu_backward<Bf16>;
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}
