#include "kernels/cpu/vector/logits.h"

static LogitStatistics row_statistics(const CrossEntropy *op, int64_t t) {
    const DType dtype = op->dtype;
    const int64_t classes = op->classes, target = op->targets[t] - op->first_id;
    const void *row = dtype_at(dtype, op->logits, t * op->stride);
    LogitStatistics result = {.max = largest_logit(dtype, row, classes)};
    double sum = 0;
    for (int64_t start = 0; start < classes; start += LOGIT_RUN) {
        Floats part = {0};
        for (int64_t i = start; i < min64(start + LOGIT_RUN, classes); i += LANES)
            part += power_of_two((load_logits(dtype, row, i, classes) - result.max) * LOG2_E);
        sum += lane_sum(part);
    }
    result.sum = (float)sum;
    if (op->targets[t] != TARGET_MASKED && target >= 0 && target < classes)
        result.target_logit = load_one(dtype, row, target);
    return result;
}

void VARIANT(logit_statistics)(const CrossEntropy *op) {
#pragma omp parallel for if (op->tokens * op->classes > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++)
        op->statistics[t] = row_statistics(op, t);
}

static LogitStatistics merge_parts(const CrossEntropy *op, int64_t t) {
    LogitStatistics whole = {.max = -INFINITY};
    for (int64_t p = 0; p < op->parts; p++)
        whole.max = fmaxf(whole.max, op->statistics[p * op->tokens + t].max);
    for (int64_t p = 0; p < op->parts; p++) {
        LogitStatistics part = op->statistics[p * op->tokens + t];
        whole.sum += part.sum * expf(part.max - whole.max);
        whole.target_logit += part.target_logit;
    }
    return whole;
}

static float loss_of(LogitStatistics whole) {
    return logf(whole.sum) + (whole.max - whole.target_logit);
}

/* Returns the loss. */
static float row_gradient(const CrossEntropy *op, int64_t t, void *row) {
    const DType dtype = op->dtype;
    const int64_t classes = op->classes, target = op->targets[t] - op->first_id;
    LogitStatistics whole = op->parts ? merge_parts(op, t) : row_statistics(op, t);
    const float scale = cross_entropy_row_scale(op, t), cap = op->soft_cap;
    float factor = scale / whole.sum * (1 + 2 * op->z_loss * (whole.max + logf(whole.sum)));
    for (int64_t i = 0; i < classes; i += LANES) {
        Floats logits = load_logits(dtype, row, i, classes);
        Floats gradient = power_of_two((logits - whole.max) * LOG2_E) * factor;
        store_some(dtype, row, i, classes - i,
                   cap > 0 ? gradient * cap_slope(logits, cap) : gradient);
    }
    float slope = cap > 0 ? cap_slope(splat(whole.target_logit), cap)[0] : 1;
    if (target >= 0 && target < classes)
        store_one(dtype, row, target,
                  (expf(whole.target_logit - whole.max) * factor - scale) * slope);
    return loss_of(whole);
}

void VARIANT(cross_entropy)(const CrossEntropy *op) {
#pragma omp parallel for schedule(static, 4) if (op->tokens * op->stride > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        void *row = dtype_at(op->dtype, op->logits, t * op->stride);
        bool masked = op->targets[t] == TARGET_MASKED;
        op->losses[t] = masked ? 0 : row_gradient(op, t, row);
        int64_t written = masked ? 0 : op->classes;
        memset(dtype_at(op->dtype, row, written), 0,
               (size_t)((op->stride - written) * dtype_size(op->dtype)));
    }
}

static bool is_hit(const CrossEntropy *op, int64_t t, LogitStatistics whole) {
    const int64_t target = op->targets[t] - op->first_id;
    if (target < 0 || target >= op->classes || whole.target_logit != whole.max)
        return false;
    for (int64_t p = 0; p < op->part; p++)
        if (op->statistics[p * op->tokens + t].max == whole.max)
            return false;
    const void *row = dtype_at(op->dtype, op->logits, t * op->stride);
    Floats ties = {0};
    for (int64_t i = 0; i < target; i += LANES)
        ties = choose(load_logits(op->dtype, row, i, target) == whole.max, splat(1), ties);
    return lane_sum(ties) == 0;
}

void VARIANT(score_targets)(const CrossEntropy *op) {
#pragma omp parallel for schedule(static, 4) if (op->tokens * op->stride > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        op->losses[t] = op->hits[t] = 0;
        if (op->targets[t] == TARGET_MASKED)
            continue;
        LogitStatistics whole = op->parts ? merge_parts(op, t) : row_statistics(op, t);
        op->losses[t] = loss_of(whole);
        op->hits[t] = is_hit(op, t, whole);
    }
}

void VARIANT(loss_sum)(const LossSum *op) {
    double loss = 0, targets = 0, hits = 0;
    for (int64_t t = 0; op->losses && t < op->tokens; t++) {
        loss += op->losses[t];
        targets += op->targets[t] != TARGET_MASKED;
    }
    for (int64_t t = 0; op->hits && t < op->tokens; t++)
        hits += op->hits[t];
    loss_sum_add(op, loss, targets, hits);
}
