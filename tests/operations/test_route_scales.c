#include "tests/operations/harness.h"

typedef struct {
    int64_t tokens, experts, chosen;
    bool accumulate, f32_gradient;
} Case;

/* Every fifth token is padding, and nobody chooses the last expert. */
static Buffer *make_choices(const Case *size) {
    Buffer *buffer = buffer_integers("choices", size->tokens * size->chosen, 1);
    int32_t *choices = buffer->host;
    for (int64_t t = 0; t < size->tokens; t++) {
        int64_t first = (int64_t)(case_random() * (double)size->experts);
        for (int64_t j = 0; j < size->chosen; j++)
            choices[t * size->chosen + j] =
                t % 5 == 4 ? NOT_ROUTED : (int32_t)((first + j) % (size->experts - 1));
    }
    return buffer;
}

static void check_route_scales(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t count = size->tokens * size->chosen;
    const DType gradient_dtype = size->f32_gradient ? DTYPE_F32 : dtype;
    Buffer *chosen = make_choices(size),
           *scores = buffer_new("scores", DTYPE_F32, size->tokens * size->experts, 1);
    for (int64_t i = 0; i < scores->count; i++)
        buffer_set(scores, i, 0.01 + case_random());
    Buffer *weights = buffer_random("weights", DTYPE_F32, count, 1, 1),
           *d_weights = buffer_random("d_weights", DTYPE_F32, count, 1, 1);
    Buffer *scales = buffer_random("scales", dtype, size->experts, 1, 2);
    Buffer *d_scales = size->accumulate
                           ? buffer_random("d_scales", gradient_dtype, size->experts, 1, 1)
                           : buffer_new("d_scales", gradient_dtype, size->experts, 1);
    const int32_t *choices = chosen->host;
    RouteScales op = {.route = {.dtype = dtype,
                                .routing = {.tokens = size->tokens,
                                            .experts = size->experts,
                                            .chosen = size->chosen,
                                            .scores = scores->data,
                                            .choices = chosen->data},
                                .rule = {.rescale = true, .scale = 1.5},
                                .weights = weights->data,
                                .d_weights = d_weights->data},
                      .gradient_dtype = gradient_dtype,
                      .scales = scales->data,
                      .d_scales = d_scales->data,
                      .accumulate = size->accumulate};
    double *sums = case_doubles(size->experts), *magnitudes = case_doubles(size->experts);
    for (int64_t j = 0; j < count; j++) {
        if (choices[j] == NOT_ROUTED)
            continue;
        const int64_t t = j / size->chosen;
        const double *row = scores->values + t * size->experts;
        double total = 0;
        for (int64_t other = t * size->chosen; other < (t + 1) * size->chosen; other++)
            total += row[choices[other]];
        double term = d_weights->values[j] * op.route.rule.scale * row[choices[j]] / total;
        sums[choices[j]] += term, magnitudes[choices[j]] += fabs(term);
        double weight = weights->values[j] * scales->values[choices[j]];
        expect(weights, j, weight, F32_ROUNDOFF * fabs(weight));
    }
    run(queue_route_scales_forward, &op);
    for (int64_t expert = 0; expert < size->experts; expert++) {
        double old = size->accumulate ? d_scales->values[expert] : 0;
        expect(d_scales, expert, old + sums[expert],
               sum_slack(count, fabs(old) + magnitudes[expert]));
    }
    run(queue_route_scales_backward, &op);
}

static void route_scales_weigh_each_expert_and_skip_padding(void **state) {
    (void)state;
    static const Case cases[] = {
        {23, 5, 2, true, false}, {1, 2, 1, false, false}, {700, 9, 3, false, true}};
    CHECK_CASES(check_route_scales, cases, PLACE_BOTH);
}

const Test route_scales_tests[] = {
    TEST(MODE_SMALL, route_scales_weigh_each_expert_and_skip_padding), {0}};
