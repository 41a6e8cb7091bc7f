#include "tests/operations/harness.h"

enum { MAX_PARTS = 3, STATISTICS_FLOATS = sizeof(DistillStatistics) / sizeof(float) };

static const float SCALE = 0.37f, Z_LOSS = 0.002f;

typedef struct {
    int64_t tokens;
    int64_t parts;              /* 0 for a whole vocabulary */
    int64_t classes[MAX_PARTS]; /* of each part */
    int64_t padding;
    float weight, temperature, soft_cap;
    double spread;   /* the student's logits are uniform within ± this */
    double distance; /* and the teacher's likewise, around this */
    bool nan;        /* in the teacher's first row */
} Case;

typedef struct {
    double *whole; /* [tokens, vocabulary], before the operation */
    Buffer *parts[MAX_PARTS];
} Logits;

typedef struct {
    const Case *size;
    int64_t vocabulary, repeats;
    Logits student, teacher;
    Buffer *targets, *weights, *losses, *divergences, *statistics;
} Operands;

static int64_t part_count(const Case *size) {
    return max64(size->parts, 1);
}

static Logits make_logits(const Operands *o, DType dtype, double centre, bool nan) {
    const Case *size = o->size;
    Logits logits = {.whole = case_doubles(size->tokens * o->vocabulary)};
    for (int64_t i = 0; i < size->tokens * o->vocabulary; i++)
        logits.whole[i] = round_to(dtype, centre + (2 * case_random() - 1) * size->spread);
    if (nan)
        logits.whole[o->vocabulary / 2] = NAN;
    for (int64_t part = 0, first = 0; part < part_count(size); first += size->classes[part++]) {
        int64_t stride = size->classes[part] + size->padding;
        logits.parts[part] = buffer_new("logits", dtype, size->tokens * stride, o->repeats);
        for (int64_t t = 0; t < size->tokens; t++)
            for (int64_t i = 0; i < size->classes[part]; i++)
                buffer_set(logits.parts[part], t * stride + i,
                           logits.whole[t * o->vocabulary + first + i]);
    }
    return logits;
}

static Operands make_operands(const Case *size, DType dtype) {
    Operands o = {.size = size};
    for (int64_t part = 0; part < part_count(size); part++)
        o.vocabulary += size->classes[part];
    o.repeats = huge_repeats(size->tokens * o.vocabulary);
    o.student = make_logits(&o, dtype, 0, false);
    o.teacher = make_logits(&o, dtype, size->distance, size->nan);
    o.targets = buffer_integers("targets", size->tokens, o.repeats);
    for (int64_t t = 0; t < size->tokens; t++) {
        int32_t any = (int32_t)(case_random() * (double)o.vocabulary);
        const int32_t choices[] = {0, (int32_t)o.vocabulary - 1, TARGET_MASKED, any, any};
        ((int32_t *)o.targets->host)[t] = choices[t % COUNT_OF(choices)];
    }
    o.weights = buffer_random("weights", DTYPE_F32, size->tokens, o.repeats, 2);
    o.losses = buffer_new("losses", DTYPE_F32, size->tokens, o.repeats);
    o.divergences = buffer_new("divergences", DTYPE_F32, size->tokens, o.repeats);
    o.statistics = buffer_new("statistics", DTYPE_F32,
                              size->parts * size->tokens * STATISTICS_FLOATS, o.repeats);
    return o;
}

static Distill make_op(const Operands *o, int64_t part) {
    const Case *size = o->size;
    Distill op = {.student = {.dtype = o->student.parts[part]->dtype,
                              .tokens = size->tokens * o->repeats,
                              .classes = size->classes[part],
                              .stride = size->classes[part] + size->padding,
                              .parts = size->parts,
                              .scale = SCALE,
                              .logits = o->student.parts[part]->data,
                              .targets = o->targets->data,
                              .losses = o->losses->data,
                              .z_loss = Z_LOSS,
                              .weights = o->weights->data,
                              .soft_cap = size->soft_cap},
                  .teacher = o->teacher.parts[part]->data,
                  .weight = size->weight,
                  .temperature = size->temperature,
                  .statistics = size->parts ? o->statistics->data : NULL,
                  .divergences = o->divergences->data};
    for (int64_t earlier = 0; earlier < part; earlier++)
        op.student.first_id += size->classes[earlier];
    return op;
}

typedef struct {
    const double *logits;
    double temperature, max, sum;
} Softmax;

static double exponent_of(const Softmax *softmax, int64_t i) {
    return (softmax->logits[i] - softmax->max) / softmax->temperature;
}

static double probability(const Softmax *softmax, int64_t i) {
    return exp(exponent_of(softmax, i)) / softmax->sum;
}

static Softmax softmax_of(const double *logits, int64_t count, double temperature) {
    Softmax softmax = {logits, temperature, -INFINITY, 0};
    for (int64_t i = 0; i < count; i++)
        softmax.max = fmax(softmax.max, logits[i]);
    for (int64_t i = 0; i < count; i++)
        softmax.sum += exp(exponent_of(&softmax, i));
    return softmax;
}

/* Of some of a row's columns. */
typedef struct {
    Softmax hard, student, teacher;
    double widest; /* exponent */
    double error;  /* relative, of a probability or a sum */
} Row;

static Row row_of(const Operands *o, int64_t token, int64_t first, int64_t count) {
    const int64_t at = token * o->vocabulary + first;
    const double temperature = o->size->temperature;
    const double widest = 2 * (o->size->spread + 1) / fmin(temperature, 1);
    return (Row){softmax_of(o->student.whole + at, count, 1),
                 softmax_of(o->student.whole + at, count, temperature),
                 softmax_of(o->teacher.whole + at, count, temperature), widest,
                 sum_slack(count, 1) + 2 * exp_error(widest)};
}

static void check_statistics(const Operands *o, int64_t part) {
    Distill op = make_op(o, part);
    const int64_t classes = op.student.classes;
    for (int64_t t = 0; t < o->size->tokens; t++) {
        Row row = row_of(o, t, op.student.first_id, classes);
        int64_t at = (part * o->size->tokens + t) * STATISTICS_FLOATS;
        int64_t target = ((int32_t *)o->targets->host)[t] - op.student.first_id;
        double gap = 0;
        for (int64_t i = 0; i < classes; i++)
            gap += exp(exponent_of(&row.teacher, i)) *
                   (exponent_of(&row.teacher, i) - exponent_of(&row.student, i));
        expect(o->statistics, at, row.hard.max, 0);
        expect(o->statistics, at + 1, row.hard.sum, row.hard.sum * row.error);
        expect(o->statistics, at + 2, 0 <= target && target < classes ? row.hard.logits[target] : 0,
               0);
        expect(o->statistics, at + 3, row.student.sum, row.student.sum * row.error);
        expect(o->statistics, at + 4, row.teacher.max, 0);
        expect(o->statistics, at + 5, row.teacher.sum, row.teacher.sum * row.error);
        expect(o->statistics, at + 6, gap, row.teacher.sum * row.widest * row.error);
    }
    op.statistics += part * op.student.tokens;
    op.student.losses = op.divergences = NULL;
    run(queue_distill_statistics, &op);
}

static void expect_row(const Operands *o, const Distill *op, Buffer *gradient, int64_t t) {
    const CrossEntropy *own = &op->student;
    const int64_t target = ((int32_t *)o->targets->host)[t];
    buffer_set(o->losses, t, -1);
    buffer_set(o->divergences, t, -1);
    expect(o->losses, t, 0, 0);
    expect(o->divergences, t, 0, 0);
    for (int64_t i = 0; i < own->stride; i++)
        expect(gradient, t * own->stride + i, 0, 0);
    if (target == TARGET_MASKED)
        return;

    Row row = row_of(o, t, 0, o->vocabulary);
    double log_sum = row.hard.max + log(row.hard.sum), divergence = 0;
    for (int64_t i = 0; i < o->vocabulary; i++)
        divergence += probability(&row.teacher, i) *
                      log(probability(&row.teacher, i) / probability(&row.student, i));
    expect(o->losses, t, isnan(divergence) ? NAN : log_sum - row.hard.logits[target],
           2 * row.error);
    expect(o->divergences, t, divergence, (2 + row.widest) * row.error);

    const double scale = SCALE * o->weights->values[t], soft = op->weight * op->temperature;
    for (int64_t i = 0; i < own->classes; i++) {
        int64_t id = own->first_id + i;
        double hard = probability(&row.hard, id) * (1 - op->weight + 2 * Z_LOSS * log_sum);
        double hot = id == target ? 1 - op->weight : 0;
        double q = soft * probability(&row.student, id), p = soft * probability(&row.teacher, id);
        double ratio = own->soft_cap > 0 ? row.hard.logits[id] / own->soft_cap : 0;
        expect(gradient, t * own->stride + i,
               scale * (hard - hot + q - p) * fmax(1 - ratio * ratio, 0),
               fabs(scale) * (fabs(hard) + hot + q + p) * 2 * row.error);
    }
}

static void check_distill(const void *parameters, DType dtype) {
    Operands o = make_operands(parameters, dtype);
    for (int64_t part = 0; part < o.size->parts; part++)
        check_statistics(&o, part);
    for (int64_t part = 0; part < part_count(o.size); part++) {
        Distill op = make_op(&o, part);
        for (int64_t t = 0; t < o.size->tokens; t++)
            expect_row(&o, &op, o.student.parts[part], t);
        run(queue_distill, &op);
    }
}

static void distillation_is_right_on_a_whole_vocabulary(void **state) {
    (void)state;
    static const Case cases[] = {{6, 0, {1203}, 5, 0.3f, 2, 0, 4, 0, false},
                                 {5, 0, {1}, 0, 0.5f, 1, 0, 4, 0, false},
                                 {5, 0, {37}, 3, 1, 1, 0, 4, -100, false},
                                 {5, 0, {64}, 0, 0, 0.5f, 2.9f, 3, 0, false}};
    CHECK_CASES(check_distill, cases, PLACE_BOTH);
}

static void distillation_is_right_on_a_split_vocabulary(void **state) {
    (void)state;
    static const Case cases[] = {{6, 3, {5, 0, 70}, 3, 0.7f, 3, 2.9f, 3, 40, false},
                                 {5, 2, {33, 1}, 7, 0.5f, 1, 0, 6, 0, false}};
    CHECK_CASES(check_distill, cases, PLACE_BOTH);
}

static void a_nan_from_the_teacher_makes_the_loss_nan(void **state) {
    (void)state;
    static const Case cases[] = {{4, 0, {37}, 3, 0.5f, 2, 0, 4, 0, true}};
    CHECK_CASES(check_distill, cases, PLACE_ALIGNED);
}

static void distillation_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{7, 0, {50257}, 47, 0.5f, 2, 0, 12, -60, false}};
    CHECK_CASES(check_distill, cases, PLACE_ALIGNED);
}

const Test distillation_tests[] = {TEST(MODE_SMALL, distillation_is_right_on_a_whole_vocabulary),
                                   TEST(MODE_SMALL, distillation_is_right_on_a_split_vocabulary),
                                   TEST(MODE_SMALL, a_nan_from_the_teacher_makes_the_loss_nan),
                                   TEST(MODE_LARGE, distillation_is_right_at_model_sizes),
                                   TEST(MODE_HUGE, distillation_is_right_at_model_sizes),
                                   {0}};
