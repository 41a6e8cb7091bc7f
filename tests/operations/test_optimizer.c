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

typedef struct {
    double first, second, first_slack;
    double factor; /* of the first moment in the update, at a rate of 1 */
} Moments;

static Moments next_moments(const Update *u, int64_t i) {
    const AdamW *op = &u->op;
    double gradient = u->gradient->values[i] * u->state.gradient_scale;
    double second = op->beta2 * u->second->values[i] + (1 - op->beta2) * gradient * gradient;
    return (Moments){op->beta1 * u->first->values[i] + (1 - op->beta1) * gradient, second,
                     sum_slack(2, fabs(u->first->values[i]) + (1 - op->beta1) * fabs(gradient)),
                     1.0 / u->state.correction1 /
                         (sqrt(second) / u->state.correction2 + op->epsilon)};
}

static void expect_update(const Update *u, int64_t i, double lr) {
    const AdamW *op = &u->op;
    Moments next = next_moments(u, i);
    double first = next.first, second = next.second, rate = lr * next.factor;
    double master = u->master->values[i] * (1 - lr * op->weight_decay) - rate * first;

    double first_slack = next.first_slack;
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
        expect_update(&u, i, u.op.lr);
    run(queue_adamw, &u.op);
    for (int64_t i = 0; i < size->count && u.weight && !size->skip; i++)
        if (u.weight->values[i] != round_to(u.weight->dtype, u.master->values[i]))
            case_fail("a weight is not its stored master, rounded");
}

static void check_lamb_squares(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Update u = make_update(size, dtype);
    Buffer *sums = buffer_random("sums", DTYPE_F64, 2, 1, 1);
    double weights = 0, updates = 0, slack = 0, repeats = (double)u.master->repeats;
    for (int64_t i = 0; i < size->count && !size->skip; i++) {
        Moments next = next_moments(&u, i);
        double decay = u.op.weight_decay * u.master->values[i];
        double update = next.first * next.factor + decay;
        double error = next.factor * next.first_slack +
                       16 * F32_ROUNDOFF * (fabs(next.first) * next.factor + fabs(decay));
        weights += repeats * u.master->values[i] * u.master->values[i];
        updates += repeats * update * update;
        slack += repeats * error * (2 * fabs(update) + error);
    }
    expect(sums, 0, sums->values[0] + weights, sum_slack(u.op.count, weights));
    expect(sums, 1, sums->values[1] + updates, sum_slack(u.op.count, updates) + slack);
    u.op.lamb = sums->data;
    run(queue_lamb_squares, &u.op);
}

static void check_trust_ratio(const void *parameters, DType dtype) {
    static const struct {
        double weights, update, ratio;
    } sums[] = {{9, 144, 0.25}, {0, 4, 1}, {4, 0, 1}};
    const Case *size = parameters;
    for (int which = 0; which < COUNT_OF(sums); which++) {
        Update u = make_update(size, dtype);
        Buffer *squares = buffer_new("sums", DTYPE_F64, 2, 1);
        buffer_set(squares, 0, sums[which].weights);
        buffer_set(squares, 1, sums[which].update);
        u.op.lamb = squares->data;
        for (int64_t i = 0; i < size->count; i++)
            expect_update(&u, i, u.op.lr * sums[which].ratio);
        run(queue_adamw, &u.op);
        buffers_free();
    }
}

/* It takes AdamW's first moment for its own. */
static void check_muon_momentum(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Update u = make_update(size, dtype);
    Buffer *direction = buffer_new("direction", DTYPE_BF16, size->count, u.first->repeats);
    MuonMomentum op = {.state_dtype = dtype,
                       .gradient_dtype = u.gradient->dtype,
                       .count = u.op.count,
                       .momentum = u.first->data,
                       .gradient = u.gradient->data,
                       .direction = direction->data,
                       .state = u.op.state,
                       .beta = 0.95,
                       .rounding = u.op.rounding};
    for (int64_t i = 0; i < size->count; i++) {
        double fresh = (1 - op.beta) * u.gradient->values[i] * u.state.gradient_scale;
        double momentum = op.beta * u.first->values[i] + fresh;
        double slack = sum_slack(2, fabs(u.first->values[i]) + fabs(fresh));
        if (size->skip) {
            expect(direction, i, 0, 0);
            continue;
        }
        expect(direction, i, op.beta * momentum + fresh, 2 * slack);
        expect_stochastic(u.first, i, momentum, slack, rounding_bits(&op.rounding, i) >> 16);
    }
    run(queue_muon_momentum, &op);
}

static void check_muon_update(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Update u = make_update(size, dtype);
    Buffer *direction = buffer_random("direction", DTYPE_BF16, size->count, u.master->repeats, 1);
    MuonUpdate op = {.state_dtype = dtype,
                     .weight_dtype = u.op.weight_dtype,
                     .count = u.op.count,
                     .master = u.op.master,
                     .weight = u.op.weight,
                     .direction = direction->data,
                     .state = u.op.state,
                     .lr = 0.01,
                     .factor = 1.7,
                     .weight_decay = 0.3,
                     .rounding = u.op.rounding};
    for (int64_t i = 0; i < size->count && !size->skip; i++) {
        double step = op.lr * op.factor * direction->values[i];
        double master = u.master->values[i] * (1 - op.lr * op.weight_decay) - step;
        double slack = sum_slack(2, fabs(u.master->values[i]) + fabs(step));
        expect_stochastic(u.master, i, master, slack, rounding_bits(&op.rounding, i));
        if (u.weight)
            expect(u.weight, i, master, slack);
    }
    run(queue_muon_update, &op);
}

typedef struct {
    int64_t rows, columns, x_gap, out_gap;
    bool has_y, in_place;
    double squares, divisor; /* the second is 0 for no norm */
} MixCase;

static void check_muon_mix(const void *parameters, DType dtype) {
    const MixCase *size = parameters;
    if (dtype != DTYPE_BF16)
        return;
    int64_t rows = size->rows, columns = size->columns;
    MuonMix op = {rows,
                  columns,
                  .x_stride = columns + size->x_gap,
                  .out_stride = columns + size->out_gap,
                  .x_factor = 3.4445f,
                  .y_factor = -2.5f};
    Buffer *x = buffer_matrix("x", dtype, rows, columns, op.x_stride, 1);
    Buffer *out = size->in_place ? x : buffer_new("out", dtype, rows * op.out_stride, 1);
    Buffer *y = size->has_y ? buffer_random("y", DTYPE_F32, rows * columns, 1, 1) : NULL;
    Buffer *norm = buffer_new("norm", DTYPE_F64, sizeof(Measures) / sizeof(double), 1);
    buffer_set(norm, 0, size->squares);
    op.x = x->data;
    op.out = out->data;
    op.y = y ? y->data : NULL;
    op.norm = size->divisor > 0 ? norm->data : NULL;
    double divisor = size->divisor > 0 ? round_to(DTYPE_BF16, size->divisor) : 1;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < columns; i++) {
            double first = op.x_factor * x->values[row * op.x_stride + i] / divisor;
            double second = y ? op.y_factor * y->values[row * columns + i] / divisor : 0;
            expect(out, row * op.out_stride + i, first + second,
                   sum_slack(2, fabs(first) + fabs(second)));
        }
    run(queue_muon_mix, &op);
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

static void lamb_sums_the_squares_and_steps_by_their_ratio(void **state) {
    (void)state;
    CHECK_CASES_WITHOUT_F16(check_lamb_squares, small_cases, PLACE_BOTH);
    CHECK_CASES_WITHOUT_F16(check_trust_ratio, whole_vectors, PLACE_ALIGNED);
}

static void muon_advances_the_momentum_and_updates(void **state) {
    (void)state;
    CHECK_CASES_WITHOUT_F16(check_muon_momentum, small_cases, PLACE_BOTH);
    CHECK_CASES_WITHOUT_F16(check_muon_update, small_cases, PLACE_BOTH);
}

static void muon_mix_is_right_with_strides_and_a_norm(void **state) {
    (void)state;
    static const MixCase cases[] = {
        {5, 13, .x_gap = 3, .has_y = true, .squares = 10.89, .divisor = 3.3},
        {3, 16, .out_gap = 8},
        {1, 70001, .has_y = true, .in_place = true},
        {1, 9, .in_place = true, .squares = 0, .divisor = 1e-7}};
    CHECK_CASES_WITHOUT_F16(check_muon_mix, cases, PLACE_BOTH);
}

static void no_optimizer_changes_its_state_in_a_skipped_step(void **state) {
    (void)state;
    static const Case cases[] = {{.count = 77, .skip = true}};
    CHECK_CASES_WITHOUT_F16(check_adamw, cases, PLACE_BOTH);
    CHECK_CASES_WITHOUT_F16(check_lamb_squares, cases, PLACE_ALIGNED);
    CHECK_CASES_WITHOUT_F16(check_muon_momentum, cases, PLACE_ALIGNED);
    CHECK_CASES_WITHOUT_F16(check_muon_update, cases, PLACE_ALIGNED);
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
    buffers_free();
    check_lamb_squares(parameters, dtype);
    buffers_free();
    check_muon_momentum(parameters, dtype);
    buffers_free();
    check_muon_update(parameters, dtype);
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
                                TEST(MODE_SMALL, lamb_sums_the_squares_and_steps_by_their_ratio),
                                TEST(MODE_SMALL, muon_advances_the_momentum_and_updates),
                                TEST(MODE_SMALL, muon_mix_is_right_with_strides_and_a_norm),
                                TEST(MODE_SMALL, no_optimizer_changes_its_state_in_a_skipped_step),
                                TEST(MODE_LARGE, optimizer_is_right_at_model_sizes),
                                TEST(MODE_HUGE, optimizer_is_right_on_huge_tensors),
                                {0}};
