/* Rows on their way to the experts and back. */
#include "tests/operations/harness.h"

DEFINE_QUEUE(sort_choices)
DEFINE_QUEUE(dispatch)
DEFINE_QUEUE(combine_forward)
DEFINE_QUEUE(combine_backward)

typedef struct {
    int64_t tokens, experts, chosen, width;
    int64_t used; /* of the experts; the others get nothing */
    bool weighted, shared, gated;
} Case;

/* Every fifth token is padding. */
static Buffer *run_sort(const Case *size) {
    const int64_t count = size->tokens * size->chosen;
    Buffer *choices = buffer_integers("choices", count, 1);
    Buffer *places = buffer_integers("places", count, 1);
    Buffer *sizes = buffer_integers("sizes", size->experts, 1);
    int32_t *choice = choices->host, *place = places->host, next = 0;
    for (int64_t i = 0; i < count; i++)
        choice[i] = i / size->chosen % 5 == 4 ? NOT_ROUTED
                                              : (int32_t)(size->experts - 1) -
                                                    (int32_t)(case_random() * (double)size->used);
    harness_prepare_norm(1);
    expect_anything(places, 0, count);
    expect_anything(sizes, 0, size->experts);
    run(queue_sort_choices,
        &(SortChoices){count, size->experts, choices->data, places->data, sizes->data});
    for (int32_t expert = NOT_ROUTED; expert < size->experts; expert++) {
        const int32_t first = next;
        for (int64_t i = 0; i < count; i++)
            if (choice[i] == expert)
                assert_int_equal(place[i], expert == NOT_ROUTED ? NOT_ROUTED : next++);
        if (expert != NOT_ROUTED)
            assert_int_equal(((int32_t *)sizes->host)[expert], next - first);
    }
    return places;
}

static void run_dispatch(const Case *size, const Buffer *places, DType dtype) {
    const int64_t width = size->width;
    Buffer *in = buffer_random("in", dtype, size->tokens * width, 1, 1);
    Buffer *sorted = buffer_new("dispatched", dtype, places->count * width, 1);
    const int32_t *place = places->host;
    for (int64_t j = 0; j < places->count; j++)
        for (int64_t i = 0; i < width && place[j] != NOT_ROUTED; i++)
            expect(sorted, place[j] * width + i, in->values[j / size->chosen * width + i], 0);
    run(queue_dispatch, &(Dispatch){dtype, size->tokens, size->chosen, width, places->data,
                                    in->data, sorted->data});
}

typedef struct {
    const Case *size;
    const int32_t *places;
    Buffer *weights, *sorted, *shared, *gate, *out, *d_out, *d_weights;
} Operands;

static double shared_factor(const Operands *o, int64_t t) {
    return o->size->gated ? 1 / (1 + exp(-o->gate->values[t])) : o->size->shared;
}

static void expect_sums(const Operands *o) {
    const int64_t width = o->size->width, chosen = o->size->chosen;
    for (int64_t i = 0; i < o->out->count; i++) {
        const int64_t t = i / width;
        double sum = shared_factor(o, t) * o->shared->values[i], magnitude = fabs(sum);
        double slack = exp_error(o->gate->values[t]) * magnitude;
        for (int64_t j = t * chosen; j < (t + 1) * chosen && o->places[j] != NOT_ROUTED; j++) {
            double term = o->sorted->values[o->places[j] * width + i % width];
            term *= o->size->weighted ? o->weights->values[j] : 1;
            sum += term, magnitude += fabs(term);
        }
        expect(o->out, i, sum, slack + sum_slack(chosen + 1, magnitude));
    }
}

/* Of one row of `terms` in token t's sum, whose weight has that relative error. Gives the weight's
 * gradient, and the slack of that. */
static double expect_term_gradient(const Operands *o, int64_t t, Buffer *terms, int64_t row,
                                   double weight, double error, double *slack) {
    const int64_t width = o->size->width;
    double sum = 0, magnitude = 0;
    for (int64_t i = 0; i < width; i++) {
        double d_out = o->d_out->values[t * width + i], term = terms->values[row * width + i];
        expect(terms, row * width + i, weight * d_out, error * fabs(weight * d_out));
        sum += d_out * term, magnitude += fabs(d_out * term);
    }
    *slack = sum_slack(width, magnitude);
    return sum;
}

static void expect_gradients(const Operands *o) {
    double slack;
    for (int64_t j = 0; j < o->weights->count; j++) {
        if (o->places[j] == NOT_ROUTED)
            continue;
        double d_weight = expect_term_gradient(o, j / o->size->chosen, o->sorted, o->places[j],
                                               o->weights->values[j], F32_ROUNDOFF, &slack);
        expect(o->d_weights, j, d_weight, slack);
    }
    for (int64_t t = 0; t < o->size->tokens && o->size->shared; t++) {
        double factor = shared_factor(o, t), error = exp_error(o->gate->values[t]);
        double d_factor = expect_term_gradient(o, t, o->shared, t, factor, error, &slack);
        if (o->size->gated)
            expect(o->gate, t, d_factor * factor * (1 - factor), slack + error * fabs(d_factor));
    }
}

/* Without weights it is dispatch's backward pass, which works in place. */
static void run_combine(const Case *size, const Buffer *places, DType dtype) {
    const int64_t count = size->tokens * size->width;
    Operands o = {.size = size,
                  .places = places->host,
                  .weights = buffer_random("weights", DTYPE_F32, places->count, 1, 1),
                  .sorted = buffer_random("sorted", dtype, size->chosen * count, 1, 1),
                  .shared = buffer_random("shared", dtype, count, 1, 1),
                  .gate = buffer_random("gate", dtype, size->tokens, 1, 5),
                  .d_out = buffer_random("d_out", dtype, count, 1, 1),
                  .d_weights = buffer_new("d_weights", DTYPE_F32, places->count, 1)};
    o.out = size->weighted ? buffer_new("out", dtype, count, 1) : o.shared;
    Combine op = {.dtype = dtype,
                  .tokens = size->tokens,
                  .chosen = size->chosen,
                  .width = size->width,
                  .places = places->data,
                  .weights = size->weighted ? o.weights->data : NULL,
                  .sorted = o.sorted->data,
                  .shared = size->shared ? o.shared->data : NULL,
                  .gate = size->gated ? o.gate->data : NULL,
                  .out = o.out->data,
                  .d_out = o.d_out->data,
                  .d_weights = o.d_weights->data};
    expect_sums(&o);
    run(queue_combine_forward, &op);
    if (!size->weighted)
        return;
    expect_gradients(&o);
    run(queue_combine_backward, &op);
}

static void check_round_trip(const void *parameters, DType dtype) {
    const Buffer *places = run_sort(parameters);
    run_dispatch(parameters, places, dtype);
    run_combine(parameters, places, dtype);
}

static void dispatch_and_combine_follow_a_stable_sort(void **state) {
    (void)state;
    static const Case cases[] = {{29, 7, 5, 37, 6, true, true, true},
                                 {1, 1, 1, 1, 1, true, false, false},
                                 {150, 40, 2, 8, 40, false, true, false},
                                 {6, 3, 1, 600, 1, true, true, false},
                                 {14, ROUTE_MAX_EXPERTS, 10, 16, 900, true, false, false}};
    CHECK_CASES(check_round_trip, cases, PLACE_BOTH);
}

static void dispatch_sorts_more_choices_than_the_smallest_parts_hold(void **state) {
    (void)state;
    run_sort(&(Case){.tokens = 4501, .experts = 5, .chosen = 8, .used = 4});
}

static void dispatch_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{1024, 128, 8, 2048, 128, true, true, true}};
    CHECK_CASES(check_round_trip, cases, PLACE_ALIGNED);
}

const Test dispatch_tests[] = {
    TEST(MODE_SMALL, dispatch_and_combine_follow_a_stable_sort),
    TEST(MODE_SMALL, dispatch_sorts_more_choices_than_the_smallest_parts_hold),
    TEST(MODE_LARGE, dispatch_is_right_at_model_sizes),
    {0}};
