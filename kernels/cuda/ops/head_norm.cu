/* RMSNorm of single heads. A team of LANES lanes takes one head of one token, a pack of N to a
 * lane. */
#include "kernels/cuda/common/shares.cuh"

template <int LANES, int N>
struct Team {
    int64_t number, count; /* in the grid */
    int column;

    __device__ Team()
        : number(((int64_t)blockIdx.x * blockDim.x + threadIdx.x) / LANES),
          count((int64_t)gridDim.x * blockDim.x / LANES), column(threadIdx.x % LANES * N) {}
};

/* A warp's teams shuffle together, so one that has run out of heads goes on with an empty one. */
template <typename T>
struct HeadRow {
    T *x, *saved;
    int size;

    __device__ HeadRow(const HeadNorm &op, int64_t index) {
        const int64_t last = op.tokens * op.heads - 1, at = min64(index, last);
        x = (T *)op.x + at / op.heads * op.stride + at % op.heads * op.head_size;
        saved = (T *)op.saved + at * op.head_size;
        size = index <= last ? (int)op.head_size : 0;
    }
};

template <int LANES, typename T, int N>
static __device__ __forceinline__ float inverse_rms_of(const HeadNorm &op, Pack<T, N> x) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < N; i++)
        squares = fmaf(x[i], x[i], squares);
    return 1 / sqrtf(lanes_reduce<LANES>(squares, Sum()) / (float)op.head_size + op.epsilon);
}

template <typename T, int LANES, int N>
static __global__ void head_norm_forward(HeadNorm op) {
    const Team<LANES, N> team;
    const Pack<T, N> weight =
        load<N>((const T *)op.weight, team.column, op.weight ? op.head_size : 0);
    for (int64_t round = 0; round < op.tokens * op.heads; round += team.count) {
        const HeadRow<T> row(op, round + team.number);
        const Pack<T, N> x = load<N>(row.x, team.column, row.size);
        const float r = inverse_rms_of<LANES>(op, x);
        float out[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            out[i] = x[i] * r * (weight[i] + op.plus_one);
        store(row.saved, team.column, row.size, x);
        store(row.x, team.column, row.size, out);
    }
}

/* Each team leaves its share of d_weight in its row of `shares`. */
template <typename T, int LANES, int N>
static __global__ void head_norm_backward(HeadNorm op, float *shares) {
    const Team<LANES, N> team;
    const Pack<T, N> weight =
        load<N>((const T *)op.weight, team.column, op.weight ? op.head_size : 0);
    float d_weight[N] = {};
    for (int64_t round = 0; round < op.tokens * op.heads; round += team.count) {
        const HeadRow<T> row(op, round + team.number);
        const Pack<T, N> x = load<N>(row.saved, team.column, row.size);
        const Pack<T, N> d_out = load<N>(row.x, team.column, row.size);
        const float inverse_rms = inverse_rms_of<LANES>(op, x), r = row.size ? inverse_rms : 0;
        float projection = 0, d_in[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            projection += d_out[i] * (weight[i] + op.plus_one) * (x[i] * r);
        projection = lanes_reduce<LANES>(projection, Sum()) / (float)op.head_size;
#pragma unroll
        for (int i = 0; i < N; i++) {
            d_weight[i] += d_out[i] * (x[i] * r);
            d_in[i] = r * (d_out[i] * (weight[i] + op.plus_one) - x[i] * r * projection);
        }
        store(row.x, team.column, row.size, d_in);
    }
    store(shares + team.number * op.head_size, team.column, op.head_size, d_weight);
}

/* Takes the smallest team that holds a head, or a warp with longer packs. Without scratch it is the
 * forward pass. */
template <typename T, int LANES = 8, int N = PACK>
static void launch_pass(cudaStream_t stream, const HeadNorm *op, float *scratch) {
    constexpr int MORE_LANES = LANES < WARP ? 2 * LANES : WARP;
    if constexpr (LANES * N < ATTENTION_MAX_HEAD_SIZE)
        if (op->head_size > LANES * N)
            return launch_pass<T, MORE_LANES, 2 * LANES * N / MORE_LANES>(stream, op, scratch);
    const int64_t lanes = op->tokens * op->heads * LANES;
    if (!scratch) {
        LAUNCH_FLAT((head_norm_forward<T, LANES, N>), lanes, stream, *op);
        return;
    }
    const int64_t threads = min64(lanes, SHARING_THREADS * PACK / N);
    LAUNCH_FLAT((head_norm_backward<T, LANES, N>), threads, stream, *op, scratch);
    if (op->d_weight)
        launch_sum_shares(stream, {scratch, threads / LANES, op->head_size, op->gradient_dtype,
                                   op->d_weight, op->accumulate});
}

extern "C" void launch_head_norm_forward(cudaStream_t stream, const HeadNorm *op) {
    FOR_DTYPE(op->dtype, launch_pass)(stream, op, nullptr);
}

extern "C" void launch_head_norm_backward(cudaStream_t stream, const HeadNorm *op, void *scratch) {
    FOR_DTYPE(op->dtype, launch_pass)(stream, op, (float *)scratch);
}
