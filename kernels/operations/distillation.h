/* A student's loss against a teacher's logits. operations.h has the conventions. */
#pragma once

#include "kernels/operations/loss.h"

/* What a row needs from one part of a split vocabulary. With s and t each model's logits less their
 * largest in this part, over the temperature, the three sums are 0 for an empty part. */
typedef struct {
    LogitStatistics student; /* at a temperature of 1 */
    float student_sum;       /* Σ exp(s) */
    float teacher_max;       /* −∞ for an empty part */
    float teacher_sum;       /* Σ exp(t) */
    float gap;               /* Σ exp(t) · (t − s) */
} DistillStatistics;

/* With p and q the softmax of the teacher's and of the student's logits over the temperature T, a
 * row's divergence is KL(p ‖ q), and its objective (1 − weight) · its loss + weight · T² · that.
 *
 * distill_statistics writes statistics[0 .. tokens) for these columns and changes nothing else.
 *
 * distill does what cross_entropy does to `student`, whose own `statistics` it does not use, but
 * the gradient is that of the objective and the z-loss. It also writes each row's divergence, 0 if
 * masked. Where that is not finite, the loss is NaN. */
typedef struct {
    CrossEntropy student;
    const void *teacher; /* logits, laid out as the student's */
    float weight, temperature;
    DistillStatistics *statistics; /* [student.parts, tokens] */
    float *divergences;            /* [tokens] */
} Distill;

/* Of the whole vocabulary, from all its parts. */
HOST_DEVICE DistillStatistics distill_merge_parts(const Distill *op, int64_t token) {
    const int64_t tokens = op->student.tokens;
    DistillStatistics whole = {{-INFINITY, 0, 0}, 0, -INFINITY, 0, 0};
    for (int64_t part = 0; part < op->student.parts; part++) {
        const DistillStatistics *own = &op->statistics[part * tokens + token];
        whole.student.max = fmaxf(whole.student.max, own->student.max);
        whole.teacher_max = fmaxf(whole.teacher_max, own->teacher_max);
    }
    for (int64_t part = 0; part < op->student.parts; part++) {
        const DistillStatistics *own = &op->statistics[part * tokens + token];
        if (own->student.sum == 0)
            continue;
        const float below = own->student.max - whole.student.max, s = below / op->temperature;
        const float t = (own->teacher_max - whole.teacher_max) / op->temperature;
        whole.student.sum += own->student.sum * expf(below);
        whole.student.target_logit += own->student.target_logit;
        whole.student_sum += own->student_sum * expf(s);
        whole.teacher_sum += own->teacher_sum * expf(t);
        whole.gap += (own->gap + own->teacher_sum * (t - s)) * expf(t);
    }
    return whole;
}

/* A row's results. Before a soft cap's slope, the gradient of a logit is
 * hard · exp(T · s) + student · exp(s) − teacher · exp(t), less `target` if it is the target's. */
typedef struct {
    float loss, divergence;
    float hard, student, teacher, target;
} DistillRow;

HOST_DEVICE DistillRow distill_row(const Distill *op, int64_t token, DistillStatistics whole) {
    const float scale = cross_entropy_row_scale(&op->student, token);
    const float soft = scale * op->weight * op->temperature, log_sum = logf(whole.student.sum);
    const float z_term = 2 * op->student.z_loss * (whole.student.max + log_sum);
    DistillRow row;
    row.divergence = whole.gap / whole.teacher_sum + logf(whole.student_sum / whole.teacher_sum);
    row.loss =
        isfinite(row.divergence) ? (whole.student.max - whole.student.target_logit) + log_sum : NAN;
    row.hard = scale * (1 - op->weight + z_term) / whole.student.sum;
    row.student = soft / whole.student_sum;
    row.teacher = soft / whole.teacher_sum;
    row.target = scale * (1 - op->weight);
    return row;
}
