#include "tests/operations/harness.h"

typedef struct {
    int64_t count;
    bool boxed; /* the array lies in some columns of a wider tensor */
    bool f16_weight;
    bool other_gradient; /* AdamW's gradient is bf16 with fp32 state, or the reverse */
    bool no_weight, skip;
} Case;

static Rounding make_rounding(const Case *size) {
    return size->boxed ? (Rounding){99, (int64_t)3 << 32, 5, 13, 40}
                       : (Rounding){7, 1000, 24, 64, 64};
}

static Buffer *make_state(const StepState *state) {
    Buffer *buffer = buffer_new("state", DTYPE_F64, sizeof *state / sizeof(double), 1);
    memcpy(buffer->host, state, sizeof *state);
    return buffer;
}

/* In bf16, expects rounding with the low 16 bits of `noise`. The repeats of a huge tensor each have
 * their own noise, so there either neighbour will do. */
static void expect_stochastic(Buffer *buffer, int64_t i, double value, double slack,
                              uint64_t noise) {
    if (buffer->dtype == DTYPE_F32) {
        expect(buffer, i, value, slack);
        return;
    }
    double low = INFINITY, high = -INFINITY;
    for (int corner = 0; corner < 4; corner++) {
        float end = (float)(corner & 1 ? value + slack : value - slack);
        uint32_t bits = buffer->repeats == 1 ? (uint32_t)noise : corner & 2 ? 0xFFFF : 0;
        double rounded = bf16_to_float(bf16_from_float_with_noise(end, bits));
        low = fmin(low, rounded);
        high = fmax(high, rounded);
    }
    expect_between(buffer, i, low, high);
}

static void check_accumulate(const void *parameters, DType dtype) {
    const Case *size = parameters;
    int64_t repeats = huge_repeats(size->count);
    Buffer *x = buffer_random("x", dtype, size->count, repeats, 0.1);
    Buffer *sum = buffer_random("sum", dtype, size->count, repeats, 1);
    Accumulate op = {dtype, size->count * repeats, x->data, sum->data, make_rounding(size)};
    for (int64_t i = 0; i < size->count; i++)
        expect_stochastic(sum, i, sum->values[i] + x->values[i], 0, rounding_bits(&op.rounding, i));
    run(queue_accumulate, &op);
}

static void queue_sum_parts(const void *op) {
    harness.backend->sum_parts(harness.device, STREAM_COMPUTE, op);
}

/* The order of the additions is promised, so the result is exact. */
static void check_parts(int64_t count, int64_t parts, DType dtype, DType sum_dtype,
                        bool accumulate) {
    Buffer *x = buffer_random("x", dtype, parts * count, 1, 1);
    Buffer *sum = accumulate ? buffer_random("sum", sum_dtype, count, 1, 1)
                             : buffer_new("sum", sum_dtype, count, 1);
    for (int64_t i = 0; i < count; i++) {
        float total = 0;
        for (int64_t part = 0; part < parts; part++)
            total += (float)x->values[part * count + i];
        total += accumulate ? (float)sum->values[i] : 0;
        total = dtype_round(sum_dtype, total);
        expect_between(sum, i, total, total);
    }
    run(queue_sum_parts,
        &(SumParts){dtype, sum_dtype, parts, count, x->data, sum->data, accumulate});
    buffers_free();
}

static void check_sum_parts(const void *parameters, DType dtype) {
    int64_t count = ((const Case *)parameters)->count;
    for (DType sum_dtype = DTYPE_F32; sum_dtype <= DTYPE_F16; sum_dtype++) {
        check_parts(count, 1, dtype, sum_dtype, false);
        check_parts(count, 3, dtype, sum_dtype, true);
    }
}

static void check_square_sum(const void *parameters, DType dtype) {
    int64_t count = ((const Case *)parameters)->count, repeats = huge_repeats(count);
    Buffer *x = buffer_random("x", dtype, count, repeats, 3);
    Buffer *totals = buffer_random("totals", DTYPE_F64, 4, 1, 1);
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += x->values[i] * x->values[i] * (double)repeats;
    expect(totals, 2, totals->values[2] + sum, sum_slack(count * repeats, sum));
    SquareSum op = {dtype, count * repeats, x->data, totals->data};
    run(queue_square_sum, &op);

    /* This is how a step learns that it must be skipped. */
    buffer_set(x, count - 1, NAN);
    expect(totals, 2, NAN, 0);
    run(queue_square_sum, &op);
}

static void check_measure(const void *parameters, DType dtype) {
    int64_t count = ((const Case *)parameters)->count, repeats = huge_repeats(count);
    Buffer *x = buffer_random("x", dtype, count, repeats, 3);
    Buffer *totals = buffer_random("totals", DTYPE_F64, 4, 1, 1);
    double squares = 0, magnitudes = 0, largest = 0, nonzeros = 0;
    for (int64_t i = 0; i < count; i++) {
        if (i % 5 == 1)
            buffer_set(x, i, i % 2 ? 0.0 : -0.0);
        squares += x->values[i] * x->values[i] * (double)repeats;
        magnitudes += fabs(x->values[i]) * (double)repeats;
        largest = fmax(largest, fabs(x->values[i]));
        nonzeros += x->values[i] != 0 ? (double)repeats : 0;
    }
    /* In some cases the largest is the one already there. */
    buffer_set(totals, 2, count % 3 ? 0 : 64);
    buffer_set(totals, 3, 7);
    expect(totals, 0, totals->values[0] + squares, sum_slack(count * repeats, squares));
    expect(totals, 1, totals->values[1] + magnitudes, sum_slack(count * repeats, magnitudes));
    expect(totals, 2, fmax(totals->values[2], largest), 0);
    expect(totals, 3, 7 + nonzeros, 0);
    run(queue_measure, &(Measure){dtype, count * repeats, x->data, totals->data});
}

typedef struct {
    Buffer *master, *first, *second, *gradient, *weight;
    StepState state;
    AdamW op;
} Update;

static Update make_update(const Case *size, DType dtype) {
    int64_t count = size->count, repeats = huge_repeats(count);
    DType other = dtype == DTYPE_F32 ? DTYPE_BF16 : DTYPE_F32;
    DType weight_dtype = size->f16_weight ? DTYPE_F16 : DTYPE_BF16;
    Update u = {.state = {.updates = 3,
                          .skip = size->skip,
                          .gradient_scale = 0.7f,
                          .correction1 = 0.271f,
                          .correction2 = 0.0547f}};
    u.master = buffer_random("master", dtype, count, repeats, 0.1);
    u.first = buffer_random("first", dtype, count, repeats, 0.01);
    u.second = buffer_new("second", dtype, count, repeats);
    u.gradient =
        buffer_random("gradient", size->other_gradient ? other : dtype, count, repeats, 0.1);
    for (int64_t i = 0; i < count; i++) {
        /* Some elements are at their first update, and some so small that epsilon decides. */
        buffer_set(u.second, i, i % 3 ? 0 : 1e-4 * case_random());
        if (i % 3 == 2) {
            buffer_set(u.first, i, 0);
            buffer_set(u.gradient, i, i % 2 ? 0 : u.gradient->values[i] * 1e-7);
        }
    }
    if (dtype == DTYPE_F32 && !size->no_weight)
        u.weight = buffer_new("weight", weight_dtype, count, repeats);
    u.op = (AdamW){.state_dtype = dtype,
                   .weight_dtype = weight_dtype,
                   .gradient_dtype = u.gradient->dtype,
                   .count = count * repeats,
                   .master = u.master->data,
                   .first = u.first->data,
                   .second = u.second->data,
                   .weight = u.weight ? u.weight->data : NULL,
                   .gradient = u.gradient->data,
                   .state = make_state(&u.state)->data,
                   .lr = 0.01,
                   .beta1 = 0.9,
                   .beta2 = 0.999,
                   .epsilon = 1e-8,
                   .weight_decay = 0.3,
                   .rounding = make_rounding(size)};
    return u;
}

static void expect_update(const Update *u, int64_t i) {
    const AdamW *op = &u->op;
    double gradient = u->gradient->values[i] * u->state.gradient_scale;
    double first = op->beta1 * u->first->values[i] + (1 - op->beta1) * gradient;
    double second = op->beta2 * u->second->values[i] + (1 - op->beta2) * gradient * gradient;
    double rate =
        op->lr / u->state.correction1 / (sqrt(second) / u->state.correction2 + op->epsilon);
    double master = u->master->values[i] * (1 - op->lr * op->weight_decay) - rate * first;

    double first_slack = sum_slack(2, fabs(u->first->values[i]) + (1 - op->beta1) * fabs(gradient));
    double second_slack = sum_slack(4, second); /* the gradient's roundings count twice */
    double master_slack = sum_slack(2, fabs(u->master->values[i])) +
                          rate * (first_slack + 16 * F32_ROUNDOFF * fabs(first));
    uint64_t noise = rounding_bits(&op->rounding, i);
    expect_stochastic(u->master, i, master, master_slack, noise);
    expect_stochastic(u->first, i, first, first_slack, noise >> 16);
    expect_stochastic(u->second, i, second, second_slack, noise >> 32);
    if (u->weight)
        expect(u->weight, i, master, master_slack);
}

static void check_adamw(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Update u = make_update(size, dtype);
    for (int64_t i = 0; i < size->count && !size->skip; i++)
        expect_update(&u, i);
    run(queue_adamw, &u.op);
    for (int64_t i = 0; i < size->count && u.weight && !size->skip; i++)
        if (u.weight->values[i] != round_to(u.weight->dtype, u.master->values[i]))
            case_fail("a weight is not its stored master, rounded");
}

static const Case small_cases[] = {
    {.count = 1},
    {.count = 7, .boxed = true, .other_gradient = true},
    {.count = 1024, .no_weight = true},
    {.count = 1531, .boxed = true, .f16_weight = true},
    {.count = 70001, .other_gradient = true},
};
static const Case whole_vectors[] = {{.count = 64}};

static void accumulate_is_right_and_rounds_by_position(void **state) {
    (void)state;
    CHECK_CASES_WITHOUT_F16(check_accumulate, small_cases, PLACE_BOTH);
    CHECK_CASES_WITHOUT_F16(check_accumulate, whole_vectors, PLACE_EACH);
}

static void sum_parts_adds_in_order_and_rounds_once(void **state) {
    (void)state;
    CHECK_CASES(check_sum_parts, small_cases, PLACE_BOTH);
}

static void square_sum_is_right_and_keeps_a_nan(void **state) {
    (void)state;
    CHECK_CASES(check_square_sum, small_cases, PLACE_BOTH);
}

static void measure_is_right_and_counts_no_padding(void **state) {
    (void)state;
    CHECK_CASES(check_measure, small_cases, PLACE_BOTH);
}

static void adamw_is_right_and_rounds_by_position(void **state) {
    (void)state;
    CHECK_CASES_WITHOUT_F16(check_adamw, small_cases, PLACE_BOTH);
    CHECK_CASES_WITHOUT_F16(check_adamw, whole_vectors, PLACE_EACH);
}

static void adamw_writes_nothing_in_a_skipped_step(void **state) {
    (void)state;
    static const Case cases[] = {{.count = 77, .skip = true}};
    CHECK_CASES_WITHOUT_F16(check_adamw, cases, PLACE_BOTH);
}

typedef struct {
    StepTotals totals;
    double clip;
    bool skip;
    double gradient_scale;
} Decision;

static void assert_near(double got, double expected, double roundoff) {
    if (!(fabs(got - expected) <= 4 * roundoff * fabs(expected)))
        case_fail("the state holds %.17g in place of %.17g", got, expected);
}

static void check_decision(const void *parameters, DType dtype) {
    (void)dtype;
    const Decision *decision = parameters;
    Buffer *totals = buffer_new("totals", DTYPE_F64, step_totals_values(MAX_NAMED_SUMS), 1);
    memcpy(totals->host, &decision->totals, sizeof(StepTotals));
    Buffer *buffer = make_state(&(StepState){.updates = 2, .skipped_steps = 5, .skip = 1});
    for (int i = 0; i < totals->count; i++)
        expect(totals, i, 0, 0);
    expect_anything(buffer, 0, buffer->count);
    run(queue_step_decide,
        &(StepDecide){totals->data, buffer->data, 100, decision->clip, 0.9, 0.5, 0, false});

    const StepState *state = buffer->host;
    assert_memory_equal(&state->totals, &decision->totals, sizeof(StepTotals));
    assert_int_equal(state->skip, decision->skip);
    assert_int_equal(state->updates, decision->skip ? 2 : 3);
    assert_int_equal(state->skipped_steps, decision->skip ? 6 : 5);
    if (decision->skip)
        return;
    assert_near(state->targets, 50, 0);
    assert_near(state->loss, 3, 0x1p-53);
    assert_near(state->gradient_norm, 8, 0x1p-53);
    assert_near(state->gradient_scale, decision->gradient_scale, F32_ROUNDOFF);
    assert_near(state->correction1, 0.271, F32_ROUNDOFF);
    assert_near(state->correction2, sqrt(0.875), F32_ROUNDOFF);
}

/* Half the nominal targets are there, so gradients and their norm count double. */
static void step_decide_clips_recounts_and_skips(void **state) {
    (void)state;
    static const Decision cases[] = {
        {{150, 50, 16, 7, {{1, 2, 3}, {0, 0, 0}, {4, 5, 6}}}, 0, false, 2},
        {{150, 50, 16, 0, {{0, 0, 0}}}, 10, false, 2},
        {{150, 50, 16, 0, {{0, 0, 0}}}, 1, false, 2 / (8 + 1e-6)},
        {{NAN, 50, 16, 0, {{0, 0, 0}}}, 1, true, 0},
        {{150, 50, INFINITY, 0, {{0, 0, 0}}}, 1, true, 0},
        {{0, 0, 0, 0, {{0, 0, 0}}}, 1, true, 0}};
    CHECK_CASES(check_decision, cases, PLACE_ALIGNED);
}

typedef struct {
    bool moves;
    LossScale before;
    double loss, targets, norm; /* the norm without the scale */
    LossScale after;
    bool overflowed, seeking;
} ScaledDecision;

static void check_scaled_decision(const void *parameters, DType dtype) {
    (void)dtype;
    const ScaledDecision *decision = parameters;
    const double scale = decision->before.value;
    Buffer *totals = buffer_new("totals", DTYPE_F64, sizeof(StepTotals) / sizeof(double), 1);
    *(StepTotals *)totals->host = (StepTotals){.loss = decision->loss,
                                               .targets = decision->targets,
                                               .gradient_squares = pow(decision->norm * scale, 2)};
    Buffer *buffer = make_state(&(StepState){.loss_scale = decision->before});
    expect_anything(totals, 0, totals->count);
    expect_anything(buffer, 0, buffer->count);
    run(queue_step_decide, &(StepDecide){.totals = totals->data,
                                         .state = buffer->data,
                                         .nominal_targets = 50,
                                         .moves_loss_scale = decision->moves});

    const StepState *state = buffer->host;
    assert_memory_equal(&state->loss_scale, &decision->after, sizeof(LossScale));
    assert_near(state->used_loss_scale, scale, 0);
    assert_int_equal(state->overflowed, decision->overflowed);
    assert_int_equal(state->seeking_scale, decision->seeking);
    assert_int_equal(state->skip, decision->norm != 4);
    if (state->skip)
        return;
    assert_near(state->gradient_norm, 4, 0x1p-53);
    assert_near(state->gradient_scale, 1 / scale, F32_ROUNDOFF);
}

static void step_decide_takes_the_loss_scale_out_and_moves_it(void **state) {
    (void)state;
    static const ScaledDecision cases[] = {
        {true, {1024, 0, 0}, 150, 50, 4, {1024, 1, 1}, false, false},
        {true, {1024, 1999, 1}, 150, 50, 4, {2048, 0, 1}, false, false},
        {true, {0x1p127f, 1999, 1}, 150, 50, 4, {0x1p127f, 0, 1}, false, false},
        {true, {1024, 0, 0}, 150, 50, INFINITY, {512, 0, 0}, true, true},
        {true, {0x1p-16f, 0, 0}, 150, 50, NAN, {0x1p-17f, 0, 0}, true, false},
        {true, {FLT_MIN, 7, 1}, 150, 50, NAN, {FLT_MIN, 0, 1}, true, false},
        {true, {1024, 0, 0}, NAN, 50, NAN, {512, 0, 0}, false, false},
        {true, {1024, 7, 1}, 0, 0, 0, {1024, 7, 1}, false, false},
        {false, {1000, 0, 0}, 150, 50, 4, {1000, 0, 0}, false, false},
        {false, {1000, 0, 0}, 150, 50, INFINITY, {1000, 0, 0}, true, false}};
    CHECK_CASES_WITHOUT_F16(check_scaled_decision, cases, PLACE_ALIGNED);
}

static void check_all(const void *parameters, DType dtype) {
    check_accumulate(parameters, dtype);
    buffers_free();
    check_square_sum(parameters, dtype);
    buffers_free();
    check_measure(parameters, dtype);
    buffers_free();
    check_adamw(parameters, dtype);
}

static void optimizer_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{.count = 1536 * 4096 + 3},
                                 {.count = 1536 * 2048, .boxed = true, .other_gradient = true}};
    CHECK_CASES_WITHOUT_F16(check_all, cases, PLACE_ALIGNED);
}

static void optimizer_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{.count = 100003}};
    CHECK_CASES_WITHOUT_F16(check_all, cases, PLACE_ALIGNED);
}

const Test optimizer_tests[] = {TEST(MODE_SMALL, accumulate_is_right_and_rounds_by_position),
                                TEST(MODE_SMALL, sum_parts_adds_in_order_and_rounds_once),
                                TEST(MODE_SMALL, square_sum_is_right_and_keeps_a_nan),
                                TEST(MODE_SMALL, measure_is_right_and_counts_no_padding),
                                TEST(MODE_SMALL, step_decide_clips_recounts_and_skips),
                                TEST(MODE_SMALL, step_decide_takes_the_loss_scale_out_and_moves_it),
                                TEST(MODE_SMALL, adamw_is_right_and_rounds_by_position),
                                TEST(MODE_SMALL, adamw_writes_nothing_in_a_skipped_step),
                                TEST(MODE_LARGE, optimizer_is_right_at_model_sizes),
                                TEST(MODE_HUGE, optimizer_is_right_on_huge_tensors),
                                {0}};
