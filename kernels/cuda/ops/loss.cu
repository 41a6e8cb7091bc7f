/* Cross-entropy. A block takes a row: one sweep finds its maximum and sum together, and a second
 * overwrites it with its gradient. The second runs backwards, to start with what is still cached.
 *
 * Columns past the last class read as −∞, and maxima start from −FLT_MAX, so that no difference is
 * ever ∞ − ∞. A NaN logit is passed over by the maximum and spoils the sum. */
#include <float.h>

#include "kernels/cuda/common/threads.cuh"

/* Packs that a thread has in flight, 64 bytes: one block a row leaves few threads on a GPU. */
template <typename T>
constexpr int AHEAD = 64 / sizeof(Pack<T>);

template <typename T>
static unsigned row_block(const CrossEntropy *op) {
    return block_for(divide_up(op->stride, AHEAD<T> * PACK), MAX_BLOCK);
}

/* The first column of this thread's j-th pack in the stretch of the row that begins at `begin`. */
static __device__ __forceinline__ int64_t column_of(int64_t begin, int j) {
    return begin + (j * blockDim.x + threadIdx.x) * PACK;
}

template <typename T>
static __device__ __forceinline__ void load_stretch(const T *row, int64_t begin, int64_t classes,
                                                    Pack<T> (&packs)[AHEAD<T>]) {
#pragma unroll
    for (int j = 0; j < AHEAD<T>; j++)
        packs[j] = load(row, column_of(begin, j), classes, -INFINITY);
}

/* When it returns, every thread of the block has read all that it needs from the row. */
template <typename T>
static __device__ __forceinline__ LogitStatistics sweep_row(const CrossEntropy &op, int64_t token) {
    const T *row = (const T *)op.logits + token * op.stride;
    const int64_t target = op.targets[token] - op.first_id;
    const float target_logit = 0 <= target && target < op.classes ? to_float(row[target]) : 0;
    float max = -FLT_MAX, sum = 0;
    for (int64_t begin = 0; begin < op.classes; begin += AHEAD<T> * PACK * blockDim.x) {
        Pack<T> packs[AHEAD<T>];
        load_stretch(row, begin, op.classes, packs);
        const float old_max = max;
#pragma unroll
        for (int i = 0; i < AHEAD<T> * PACK; i++)
            max = fmaxf(max, packs[i / PACK][i % PACK]);
        sum *= fast_exp(old_max - max);
#pragma unroll
        for (int i = 0; i < AHEAD<T> * PACK; i++)
            sum += fast_exp(packs[i / PACK][i % PACK] - max);
    }
    const float row_max = block_reduce(max, Max(), -FLT_MAX);
    const float row_sum = block_sum(sum * fast_exp(max - row_max));
    return {op.classes > 0 ? row_max : -INFINITY, row_sum, target_logit};
}

template <typename T>
static __global__ void __launch_bounds__(MAX_BLOCK) logit_statistics(CrossEntropy op) {
    for (int64_t token = blockIdx.x; token < op.tokens; token += gridDim.x) {
        const LogitStatistics statistics = sweep_row<T>(op, token);
        if (threadIdx.x == 0)
            op.statistics[token] = statistics;
    }
}

extern "C" void launch_logit_statistics(cudaStream_t stream, const CrossEntropy *op) {
    auto kernel = FOR_DTYPE(op->dtype, logit_statistics);
    LAUNCH(kernel, grid_for(op->tokens), FOR_DTYPE(op->dtype, row_block)(op), 0, stream, *op);
}

static __device__ __forceinline__ LogitStatistics merge_parts(const CrossEntropy &op,
                                                              int64_t token) {
    LogitStatistics whole = {-FLT_MAX, 0, 0};
    for (int64_t part = 0; part < op.parts; part++)
        whole.max = fmaxf(whole.max, op.statistics[part * op.tokens + token].max);
    for (int64_t part = 0; part < op.parts; part++) {
        const LogitStatistics statistics = op.statistics[part * op.tokens + token];
        whole.sum += statistics.sum * fast_exp(statistics.max - whole.max);
        whole.target_logit += statistics.target_logit;
    }
    return whole;
}

template <typename T>
static __device__ __forceinline__ LogitStatistics whole_row(const CrossEntropy &op, int64_t token) {
    return op.parts > 0 ? merge_parts(op, token) : sweep_row<T>(op, token);
}

static __device__ __forceinline__ float loss_of(LogitStatistics whole) {
    return (whole.max - whole.target_logit) + logf(whole.sum);
}

template <typename T, bool CAPPED>
static __device__ __forceinline__ void write_gradient(const CrossEntropy &op, int64_t token,
                                                      LogitStatistics whole) {
    T *row = (T *)op.logits + token * op.stride;
    int64_t target = op.targets[token] - op.first_id;
    if (target >= op.classes)
        target = -1; /* in a later part, not in this one's padding */
    const float scale = cross_entropy_row_scale(&op, token);
    const float factor = scale / whole.sum * (1 + 2 * op.z_loss * (whole.max + logf(whole.sum)));
    const int stretch = AHEAD<T> * PACK * blockDim.x;
    for (int64_t begin = round_up(op.stride, stretch) - stretch; begin >= 0; begin -= stretch) {
        Pack<T> packs[AHEAD<T>];
        load_stretch(row, begin, op.classes, packs);
#pragma unroll
        for (int j = 0; j < AHEAD<T>; j++) {
            const int64_t column = column_of(begin, j);
            const int hot = (int)min64(max64(target - column, -1), PACK);
            float gradient[PACK];
#pragma unroll
            for (int i = 0; i < PACK; i++)
                gradient[i] = fast_exp(packs[j][i] - whole.max) * factor - (i == hot ? scale : 0);
            if constexpr (CAPPED) {
#pragma unroll
                for (int i = 0; i < PACK; i++) {
                    const float ratio = __fdividef(packs[j][i], op.soft_cap);
                    gradient[i] *= fmaxf(1 - ratio * ratio, 0);
                }
            }
            store(row, column, op.stride, gradient);
        }
    }
}

template <typename T, bool CAPPED>
static __global__ void __launch_bounds__(MAX_BLOCK)
    cross_entropy(CrossEntropy op, const Variables *variables) {
    restore_cross_entropy(&op, variables);
    for (int64_t token = blockIdx.x; token < op.tokens; token += gridDim.x) {
        float loss = 0;
        if (op.targets[token] == TARGET_MASKED) {
            for (int64_t begin = 0; begin < op.stride; begin += PACK * blockDim.x)
                store((T *)op.logits + token * op.stride, column_of(begin, 0), op.stride,
                      Pack<T>{});
        } else {
            const LogitStatistics whole = whole_row<T>(op, token);
            loss = loss_of(whole);
            write_gradient<T, CAPPED>(op, token, whole);
        }
        if (threadIdx.x == 0)
            op.losses[token] = loss;
    }
}

extern "C" void launch_cross_entropy(cudaStream_t stream, const CrossEntropy *op,
                                     const Variables *variables) {
    auto plain = FOR_DTYPE(op->dtype, cross_entropy, false);
    auto capped = FOR_DTYPE(op->dtype, cross_entropy, true);
    auto kernel = op->soft_cap > 0 ? capped : plain;
    LAUNCH(kernel, grid_for(op->tokens), FOR_DTYPE(op->dtype, row_block)(op), 0, stream, *op,
           variables);
}

/* The whole block calls it, and all its threads take the same path. */
template <typename T>
static __device__ __forceinline__ bool is_hit(const CrossEntropy &op, int64_t token,
                                              LogitStatistics whole) {
    const int64_t target = op.targets[token] - op.first_id;
    if (target < 0 || target >= op.classes || whole.target_logit != whole.max)
        return false;
    float earlier = -INFINITY;
    for (int64_t part = 0; part < op.part; part++)
        earlier = fmaxf(earlier, op.statistics[part * op.tokens + token].max);
    const T *row = (const T *)op.logits + token * op.stride;
    for (int64_t begin = 0; begin < target; begin += PACK * blockDim.x) {
        const Pack<T> pack = load(row, column_of(begin, 0), target, -INFINITY);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            earlier = fmaxf(earlier, pack[i]);
    }
    return block_reduce(earlier, Max(), -INFINITY) < whole.max;
}

template <typename T>
static __global__ void __launch_bounds__(MAX_BLOCK) score_targets(CrossEntropy op) {
    for (int64_t token = blockIdx.x; token < op.tokens; token += gridDim.x) {
        float loss = 0, hit = 0;
        if (op.targets[token] != TARGET_MASKED) {
            const LogitStatistics whole = whole_row<T>(op, token);
            loss = loss_of(whole);
            hit = is_hit<T>(op, token, whole);
        }
        if (threadIdx.x == 0) {
            op.losses[token] = loss;
            op.hits[token] = hit;
        }
    }
}

extern "C" void launch_score_targets(cudaStream_t stream, const CrossEntropy *op) {
    auto kernel = FOR_DTYPE(op->dtype, score_targets);
    LAUNCH(kernel, grid_for(op->tokens), FOR_DTYPE(op->dtype, row_block)(op), 0, stream, *op);
}

static __global__ void __launch_bounds__(MAX_BLOCK) loss_sum(LossSum op) {
    double loss = 0, targets = 0, hits = 0;
    FOR_EACH_ITEM(token, op.tokens) {
        if (op.losses) {
            loss += op.losses[token];
            targets += op.targets[token] != TARGET_MASKED;
        }
        if (op.hits)
            hits += op.hits[token];
    }
    loss = block_sum(loss);
    targets = block_sum(targets);
    hits = block_sum(hits);
    if (threadIdx.x == 0)
        loss_sum_add(&op, loss, targets, hits);
}

extern "C" void launch_loss_sum(cudaStream_t stream, const LossSum *op) {
    LAUNCH(loss_sum, 1, block_for(op->tokens, MAX_BLOCK), 0, stream, *op);
}
