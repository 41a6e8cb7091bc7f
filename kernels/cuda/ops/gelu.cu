/* GELU. An item is one pack. */
#include "kernels/cuda/common/amax.cuh"
#include "kernels/cuda/common/gelu.cuh"

template <typename T>
static __global__ void gelu_forward(Gelu op) {
    Largest largest;
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const Pack<T> x = load((const T *)op.in, item * PACK, op.count);
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = x[i] * gate_of(x[i], op.tanh_form).value;
        store((T *)op.out, item * PACK, op.count, out);
        largest.add(out);
    }
    largest.raise<T>(op.amax);
}

extern "C" void launch_gelu_forward(cudaStream_t stream, const Gelu *op) {
    auto kernel = FOR_DTYPE(op->dtype, gelu_forward);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op);
}

template <typename T>
static __global__ void gelu_backward(Gelu op) {
    Largest largest;
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const Pack<T> x = load((const T *)op.in, item * PACK, op.count);
        const Pack<T> d_out = load((const T *)op.d_out, item * PACK, op.count);
        float d_in[PACK], out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const Gate gate = gate_of(x[i], op.tanh_form);
            d_in[i] = d_out[i] * (gate.value + x[i] * gate.slope);
            out[i] = x[i] * gate.value;
        }
        store((T *)op.d_in, item * PACK, op.count, d_in);
        largest.add(d_in);
        if (op.writes_out)
            store((T *)op.out, item * PACK, op.count, out);
    }
    largest.raise<T>(op.amax);
}

extern "C" void launch_gelu_backward(cudaStream_t stream, const Gelu *op) {
    auto kernel = FOR_DTYPE(op->dtype, gelu_backward);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op);
}
