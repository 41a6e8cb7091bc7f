/* SwiGLU and its variants. An item is one pack of a token's gates, with the matching pack of its
 * ups. */
#include "kernels/cuda/common/amax.cuh"
#include "kernels/cuda/common/gelu.cuh"

static __device__ __forceinline__ float gate_cut_off(float x) {
    return x > CLAMPED_GATE_LIMIT ? CLAMPED_GATE_LIMIT : x;
}

static __device__ __forceinline__ float up_clamped(float x) {
    return x < -CLAMPED_GATE_LIMIT ? -CLAMPED_GATE_LIMIT : gate_cut_off(x);
}

template <GateKind KIND>
static __device__ __forceinline__ float activate(float gate, float up) {
    if (KIND == GATE_CLAMPED) {
        const float g = gate_cut_off(gate);
        return g * sigmoid(CLAMPED_GATE_SLOPE * g) * (up_clamped(up) + 1);
    }
    return gate *
           (KIND == GATE_SILU ? sigmoid(gate) : gate_of(gate, KIND == GATE_GELU_TANH).value) * up;
}

template <GateKind KIND, typename T>
static __device__ __forceinline__ void activate_pack(Pack<T> gate, Pack<T> up, float (&out)[PACK]) {
#pragma unroll
    for (int i = 0; i < PACK; i++)
        out[i] = activate<KIND>(gate[i], up[i]);
}

template <GateKind KIND>
static __device__ __forceinline__ void differentiate(float gate, float up, float d_out,
                                                     float &d_gate, float &d_up) {
    if constexpr (KIND == GATE_SILU) {
        const float s = sigmoid(gate);
        d_gate = d_out * up * s * (1 + gate * (1 - s));
        d_up = d_out * gate * s;
    } else if constexpr (KIND == GATE_CLAMPED) {
        const float g = gate_cut_off(gate), u = up_clamped(up), s = sigmoid(CLAMPED_GATE_SLOPE * g);
        d_gate = g == gate ? d_out * s * (u + 1) * (1 + CLAMPED_GATE_SLOPE * g * (1 - s)) : 0;
        d_up = u == up ? d_out * s * g : 0;
    } else {
        const Gate phi = gate_of(gate, KIND == GATE_GELU_TANH);
        d_gate = d_out * up * (phi.value + gate * phi.slope);
        d_up = d_out * gate * phi.value;
    }
}

/* In GateKind's order. */
#define VARIANTS(kernel, dtype)                                                                    \
    {                                                                                              \
        FOR_DTYPE(dtype, kernel, GATE_SILU), FOR_DTYPE(dtype, kernel, GATE_GELU_ERF),              \
            FOR_DTYPE(dtype, kernel, GATE_GELU_TANH), FOR_DTYPE(dtype, kernel, GATE_CLAMPED)       \
    }

template <typename T, GateKind KIND>
static __global__ void swiglu_forward(Swiglu op) {
    Largest largest;
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t row = item / packs * op.width, column = item % packs * PACK;
        const T *gates = (const T *)op.gate_up + 2 * row;
        const Pack<T> gate = load(gates, column, op.width);
        const Pack<T> up = load(gates + op.width, column, op.width);
        float out[PACK];
        activate_pack<KIND>(gate, up, out);
        store((T *)op.out + row, column, op.width, out);
        largest.add(out);
    }
    largest.raise<T>(op.amax);
}

extern "C" void launch_swiglu_forward(cudaStream_t stream, const Swiglu *op) {
    void (*const kernels[])(Swiglu) = VARIANTS(swiglu_forward, op->dtype);
    auto kernel = kernels[op->gate];
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

template <typename T, GateKind KIND>
static __global__ void swiglu_backward(Swiglu op) {
    Largest largest;
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t row = item / packs * op.width, column = item % packs * PACK;
        const T *gates = (const T *)op.gate_up + 2 * row;
        const Pack<T> gate = load(gates, column, op.width);
        const Pack<T> up = load(gates + op.width, column, op.width);
        const Pack<T> d_out = load((const T *)op.d_out + row, column, op.width);
        float d_gate[PACK], d_up[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            differentiate<KIND>(gate[i], up[i], d_out[i], d_gate[i], d_up[i]);
        T *d_gates = (T *)op.d_gate_up + 2 * row;
        store(d_gates, column, op.width, d_gate);
        store(d_gates + op.width, column, op.width, d_up);
        largest.add(d_gate);
        largest.add(d_up);
        if (op.writes_out) {
            float out[PACK];
            activate_pack<KIND>(gate, up, out);
            store((T *)op.out + row, column, op.width, out);
        }
    }
    largest.raise<T>(op.amax);
}

extern "C" void launch_swiglu_backward(cudaStream_t stream, const Swiglu *op) {
    void (*const kernels[])(Swiglu) = VARIANTS(swiglu_backward, op->dtype);
    auto kernel = kernels[op->gate];
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}
