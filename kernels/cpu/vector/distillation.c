#include "kernels/cpu/vector/logits.h"

INLINE Floats exponential(Floats x) {
    return power_of_two(x * LOG2_E);
}

static DistillStatistics row_statistics(const Distill *op, int64_t token) {
    const CrossEntropy *own = &op->student;
    const DType dtype = own->dtype;
    const int64_t classes = own->classes, target = own->targets[token] - own->first_id;
    const void *student = dtype_at(dtype, own->logits, token * own->stride);
    const void *teacher = dtype_at(dtype, op->teacher, token * own->stride);
    const float student_max = largest_logit(dtype, student, classes);
    const float teacher_max = largest_logit(dtype, teacher, classes), cooling = 1 / op->temperature;

    double hard_sum = 0, student_sum = 0, teacher_sum = 0, gap = 0;
    for (int64_t start = 0; start < classes; start += LOGIT_RUN) {
        Floats hard = {0}, of_student = {0}, of_teacher = {0}, gaps = {0};
        for (int64_t i = start; i < min64(start + LOGIT_RUN, classes); i += LANES) {
            Floats below = load_logits(dtype, student, i, classes) - student_max;
            Floats s = below * cooling;
            Floats t = (load_logits(dtype, teacher, i, classes) - teacher_max) * cooling;
            Floats p = exponential(t), q = exponential(s);
            hard += cooling == 1 ? q : exponential(below);
            of_student += q;
            of_teacher += p;
            gaps += choose(lane_numbers() < (int32_t)(classes - i), p * (t - s), splat(0));
        }
        hard_sum += lane_sum(hard);
        student_sum += lane_sum(of_student);
        teacher_sum += lane_sum(of_teacher);
        gap += lane_sum(gaps);
    }
    float target_logit = target >= 0 && target < classes ? load_one(dtype, student, target) : 0;
    return (DistillStatistics){{student_max, (float)hard_sum, target_logit},
                               (float)student_sum,
                               teacher_max,
                               (float)teacher_sum,
                               (float)gap};
}

void VARIANT(distill_statistics)(const Distill *op) {
#pragma omp parallel for if (op->student.tokens * op->student.classes > PARALLEL_ELEMENTS)
    for (int64_t token = 0; token < op->student.tokens; token++)
        op->statistics[token] = row_statistics(op, token);
}

static DistillRow row_gradient(const Distill *op, int64_t token, void *student) {
    const CrossEntropy *own = &op->student;
    const DType dtype = own->dtype;
    const int64_t classes = own->classes, target = own->targets[token] - own->first_id;
    const void *teacher = dtype_at(dtype, op->teacher, token * own->stride);
    const DistillStatistics whole =
        own->parts ? distill_merge_parts(op, token) : row_statistics(op, token);
    const DistillRow row = distill_row(op, token, whole);
    const float cooling = 1 / op->temperature, cap = own->soft_cap;
    for (int64_t i = 0; i < classes; i += LANES) {
        Floats logits = load_logits(dtype, student, i, classes), below = logits - whole.student.max;
        Floats q = exponential(below * cooling);
        Floats p =
            exponential((load_logits(dtype, teacher, i, classes) - whole.teacher_max) * cooling);
        Floats gradient = (cooling == 1 ? q : exponential(below)) * row.hard +
                          (q * row.student - p * row.teacher);
        gradient -= choose(lane_numbers() == (int32_t)(target - i), splat(row.target), splat(0));
        store_some(dtype, student, i, classes - i,
                   cap > 0 ? gradient * cap_slope(logits, cap) : gradient);
    }
    return row;
}

void VARIANT(distill)(const Distill *op) {
    const CrossEntropy *own = &op->student;
#pragma omp parallel for schedule(static, 4) if (own->tokens * own->stride > PARALLEL_ELEMENTS)
    for (int64_t token = 0; token < own->tokens; token++) {
        void *student = dtype_at(own->dtype, own->logits, token * own->stride);
        bool masked = own->targets[token] == TARGET_MASKED;
        DistillRow row = masked ? (DistillRow){0} : row_gradient(op, token, student);
        own->losses[token] = row.loss;
        op->divergences[token] = row.divergence;
        int64_t written = masked ? 0 : own->classes;
        memset(dtype_at(own->dtype, student, written), 0,
               (size_t)((own->stride - written) * dtype_size(own->dtype)));
    }
}
