/* Distillation. A block takes a row of both models' logits: one sweep finds their maxima, a second
 * the sums, and a third overwrites the student's with its gradient. The maxima come first because
 * the divergence is a small difference, which sums of the logits themselves would lose. */
#include "kernels/cuda/common/threads.cuh"

template <typename T>
struct RowPair {
    T *student;
    const T *teacher;
};

template <typename T>
static __device__ __forceinline__ RowPair<T> row_pair(const Distill &op, int64_t token) {
    const int64_t first = token * op.student.stride;
    return {(T *)op.student.logits + first, (const T *)op.teacher + first};
}

#define EACH_PACK(column, columns)                                                                 \
    for (int64_t column = threadIdx.x * PACK; (column) < (columns); (column) += blockDim.x * PACK)

/* When it returns, every thread of the block has read all that it needs from the rows. */
template <typename T>
static __device__ __forceinline__ DistillStatistics sweep_pair(const Distill &op, int64_t token) {
    const RowPair<T> rows = row_pair<T>(op, token);
    const int64_t classes = op.student.classes;
    const int64_t target = op.student.targets[token] - op.student.first_id;
    const float target_logit = 0 <= target && target < classes ? to_float(rows.student[target]) : 0;
    float student_max = -INFINITY, teacher_max = -INFINITY;
    EACH_PACK (column, classes) {
        const Pack<T> student = load(rows.student, column, classes, -INFINITY);
        const Pack<T> teacher = load(rows.teacher, column, classes, -INFINITY);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            student_max = fmaxf(student_max, student[i]);
            teacher_max = fmaxf(teacher_max, teacher[i]);
        }
    }
    student_max = block_reduce(student_max, Max(), -INFINITY);
    teacher_max = block_reduce(teacher_max, Max(), -INFINITY);

    const float cooling = 1 / op.temperature;
    float hard_sum = 0, student_sum = 0, teacher_sum = 0, gap = 0;
    EACH_PACK (column, classes) {
        const Pack<T> student = load(rows.student, column, classes, -INFINITY);
        const Pack<T> teacher = load(rows.teacher, column, classes, -INFINITY);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float below = student[i] - student_max, s = below * cooling;
            const float t = (teacher[i] - teacher_max) * cooling, p = fast_exp(t);
            hard_sum += fast_exp(below);
            student_sum += fast_exp(s);
            teacher_sum += p;
            gap += column + i < classes ? p * (t - s) : 0;
        }
    }
    return {{student_max, block_sum(hard_sum), target_logit},
            block_sum(student_sum),
            teacher_max,
            block_sum(teacher_sum),
            block_sum(gap)};
}

template <typename T>
static __global__ void __launch_bounds__(MAX_BLOCK) distill_statistics(Distill op) {
    for (int64_t token = blockIdx.x; token < op.student.tokens; token += gridDim.x) {
        const DistillStatistics statistics = sweep_pair<T>(op, token);
        if (threadIdx.x == 0)
            op.statistics[token] = statistics;
    }
}

static unsigned pair_block(const Distill *op) {
    return block_for(divide_up(op->student.stride, 2 * PACK), MAX_BLOCK);
}

extern "C" void launch_distill_statistics(cudaStream_t stream, const Distill *op) {
    auto kernel = FOR_DTYPE(op->student.dtype, distill_statistics);
    LAUNCH(kernel, grid_for(op->student.tokens), pair_block(op), 0, stream, *op);
}

template <typename T>
static __device__ __forceinline__ DistillRow distill_gradient(const Distill &op, int64_t token) {
    const DistillStatistics whole =
        op.student.parts > 0 ? distill_merge_parts(&op, token) : sweep_pair<T>(op, token);
    const DistillRow row = distill_row(&op, token, whole);
    const RowPair<T> rows = row_pair<T>(op, token);
    const int64_t classes = op.student.classes;
    const int64_t target = op.student.targets[token] - op.student.first_id;
    const float cooling = 1 / op.temperature;
    const float inverse_cap = op.student.soft_cap > 0 ? 1 / op.student.soft_cap : 0;
    EACH_PACK (column, op.student.stride) {
        const Pack<T> student = load(rows.student, column, classes, -INFINITY);
        const Pack<T> teacher = load(rows.teacher, column, classes, -INFINITY);
        float gradient[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float below = student[i] - whole.student.max, ratio = student[i] * inverse_cap;
            const float soft = fast_exp(below * cooling) * row.student -
                               fast_exp((teacher[i] - whole.teacher_max) * cooling) * row.teacher;
            const float sum =
                fast_exp(below) * row.hard + soft - (column + i == target ? row.target : 0);
            gradient[i] = column + i < classes ? sum * fmaxf(1 - ratio * ratio, 0) : 0;
        }
        store(rows.student, column, op.student.stride, gradient);
    }
    return row;
}

template <typename T>
static __global__ void __launch_bounds__(MAX_BLOCK)
    distill(Distill op, const Variables *variables) {
    restore_cross_entropy(&op.student, variables);
    for (int64_t token = blockIdx.x; token < op.student.tokens; token += gridDim.x) {
        DistillRow row = {};
        if (op.student.targets[token] != TARGET_MASKED) {
            row = distill_gradient<T>(op, token);
        } else {
            EACH_PACK (column, op.student.stride)
                store(row_pair<T>(op, token).student, column, op.student.stride, Pack<T>{});
        }
        if (threadIdx.x == 0) {
            op.student.losses[token] = row.loss;
            op.divergences[token] = row.divergence;
        }
    }
}

extern "C" void launch_distill(cudaStream_t stream, const Distill *op, const Variables *variables) {
    auto kernel = FOR_DTYPE(op->student.dtype, distill);
    LAUNCH(kernel, grid_for(op->student.tokens), pair_block(op), 0, stream, *op, variables);
}
