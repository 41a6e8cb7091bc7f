/* A matmul of any types and scales, with one thread for each element of the result. */
#include "kernels/cuda/common/threads.cuh"

template <DType FP8>
struct Fp8Element {
    Fp8 code;
};

template <DType FP8>
static __device__ __forceinline__ float to_float(Fp8Element<FP8> element) {
    return fp8_to_float(FP8, element.code);
}

template <typename B, typename A>
static __global__ void plain_matmul(Matmul op) {
    FOR_EACH_ITEM(item, op.m * op.n) {
        const int64_t row = item / op.n, column = item % op.n;
        const A *a = (const A *)op.a.data + (op.a.transposed ? row : row * op.a.stride);
        const B *b = (const B *)op.b.data + (op.b.transposed ? column * op.b.stride : column);
        const int64_t a_step = op.a.transposed ? op.a.stride : 1;
        const int64_t b_step = op.b.transposed ? 1 : op.b.stride;
        float sum = 0;
        for (int64_t i = 0; i < op.k; i++)
            sum += to_float(a[i * a_step]) * to_float(b[i * b_step]);
        sum *= matmul_scale(&op);
        const int64_t at = row * op.c_stride + column;
        dtype_set(op.c_dtype, op.c, at,
                  op.accumulate ? dtype_get(op.c_dtype, op.c, at) + sum : sum);
    }
}

template <typename A>
static auto kernel_for(DType b) {
    return FOR_DTYPE(b, plain_matmul, A);
}

template <DType A>
static auto fp8_kernel_for(DType b) {
    return b == DTYPE_E4M3 ? plain_matmul<Fp8Element<DTYPE_E4M3>, Fp8Element<A>>
                           : plain_matmul<Fp8Element<DTYPE_E5M2>, Fp8Element<A>>;
}

extern "C" void launch_plain_matmul(cudaStream_t stream, const Matmul *op) {
    const DType a = op->a.dtype, b = op->b.dtype;
    auto kernel = !dtype_is_fp8(a)  ? FOR_DTYPE(a, kernel_for)(b)
                  : a == DTYPE_E4M3 ? fp8_kernel_for<DTYPE_E4M3>(b)
                                    : fp8_kernel_for<DTYPE_E5M2>(b);
    LAUNCH_FLAT(kernel, op->m * op->n, stream, *op);
}
