/* The gate on a mixer's result. An item is one pack of a token. */
#include "kernels/cuda/common/threads.cuh"

template <typename T>
static __global__ void output_gate_forward(OutputGate op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t t = item / packs, column = item % packs * PACK;
        const Pack<T> gate = load((const T *)op.gate + t * op.gate_stride, column, op.width);
        const Pack<T> x = load((const T *)op.x + t * op.width, column, op.width);
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = x[i] * sigmoid(gate[i]) * (op.silu ? gate[i] : 1);
        store((T *)op.out + t * op.width, column, op.width, out);
    }
}

extern "C" void launch_output_gate_forward(cudaStream_t stream, const OutputGate *op) {
    auto kernel = FOR_DTYPE(op->dtype, output_gate_forward);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

template <typename T>
static __global__ void output_gate_backward(OutputGate op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t t = item / packs, column = item % packs * PACK;
        T *d_row = (T *)op.d_x + t * op.width;
        const Pack<T> gate = load((const T *)op.gate + t * op.gate_stride, column, op.width);
        const Pack<T> x = load((const T *)op.x + t * op.width, column, op.width);
        const Pack<T> d_out = load(d_row, column, op.width);
        float d_x[PACK], d_gate[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float s = sigmoid(gate[i]), scaled = d_out[i] * s;
            d_gate[i] = scaled * x[i] * (op.silu ? 1 + gate[i] * (1 - s) : 1 - s);
            d_x[i] = scaled * (op.silu ? gate[i] : 1);
        }
        store((T *)op.d_gate + t * op.gate_stride, column, op.width, d_gate);
        store(d_row, column, op.width, d_x);
    }
}

extern "C" void launch_output_gate_backward(cudaStream_t stream, const OutputGate *op) {
    auto kernel = FOR_DTYPE(op->dtype, output_gate_backward);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}
