#include "engine/cli/config/auto_values.h"

#include <math.h>
#include <stdlib.h>

#include "engine/cli/config/settings.h"

enum { DEFAULT_SEQ_LEN = 1024, MAX_AUTO_WARMUP = 1000 };
static const double DEFAULT_SAVE_MINUTES = 30, MAX_STEPS = 1e10, MAX_TOKENS = 1e18;

/* Each list begins in the order of the units. */
enum { BY_EPOCHS = RUN_UNITS, BY_FRACTION = RUN_UNITS };
static const char *const lengths[] = {"steps", "samples", "tokens", "epochs", NULL};
static const char *const warmups[] = {"warmup-steps", "warmup-samples", "warmup-tokens",
                                      "warmup-fraction", NULL};
static const char *const decays[] = {"decay-steps", "decay-samples", "decay-tokens", NULL};
static const char *const ramps[] = {"batch-ramp-steps", "batch-ramp-samples", "batch-ramp-tokens",
                                    NULL};

Status auto_values_check(const Options *given) {
    TRY(options_choose_one(given, lengths, &(int){0}));
    TRY(options_choose_one(given, warmups, &(int){0}));
    TRY(options_choose_one(given, decays, &(int){0}));
    return options_choose_one(given, ramps, &(int){0});
}

/* auto_values_check() has refused a tie. */
static int chosen_of(const Options *given, const char *const *names) {
    int chosen = 0;
    (void)options_choose_one(given, names, &chosen);
    return chosen;
}

double length_in_epochs(const Options *given, const Options *options) {
    int chosen = chosen_of(given, lengths);
    return chosen == BY_EPOCHS ? options->epochs : chosen == IN_STEPS && options->steps == AUTO;
}

int64_t default_seq_len(const ModelConfig *config) {
    return min64(DEFAULT_SEQ_LEN, model_max_length(config));
}

/* 3e-3 at width 128 and 3e-4 at 4096, in two digits. Loaded weights take a tenth of that, but an
 * adapter, which starts from nothing, takes it all. Preferences take a tenth of either.
 * Post-norm layers need the tenth from the start, as in BERT's paper. LAMB's rate is a share of a
 * matrix's own size, which is far below 1, so it is ten times the others'. */
static double default_rate(const ModelConfig *config, bool from_weights, const Options *options) {
    double rate = 3e-3 * pow(128 / fmax((double)config->hidden, 128), 2.0 / 3) *
                  ((from_weights || model_is_encoder(config)) && !config->lora.rank ? 0.1 : 1) *
                  (from_weights && objective_kind(options) == OBJECTIVE_PREFERENCE ? 0.1 : 1) *
                  (chosen_optimizer(options) == &lamb_optimizer ? 10 : 1);
    return strtod(path_format("%.1e", rate).text, NULL);
}

/* From the schedule's origin to the end of `step`, which is the last one done or later. Those done
 * count at the sizes that they had. */
static int64_t taken_until(const Progress *progress, const Options *options, int64_t step,
                           RunUnit unit) {
    Phase phase = phase_settings(options);
    phase.first_step = progress->step + 1;
    phase.samples = progress_taken(progress, progress->step, IN_SAMPLES);
    phase.tokens = progress_taken(progress, progress->step, IN_TOKENS);
    return phase_taken(&phase, step + 1, unit) -
           progress_taken(progress, progress->schedule_origin, unit);
}

/* The fewest steps that take `wanted` from the schedule's origin. */
static Status steps_for(const Progress *progress, double wanted, RunUnit unit, Options *options) {
    int64_t done = progress->step, low = 0;
    int64_t high =
        (int64_t)fmin(MAX_STEPS, MAX_TOKENS / (double)(options->global_batch * options->seq_len));
    if ((double)taken_until(progress, options, done + high, unit) < wanted)
        return fail(
            ERROR_INPUT,
            "the run would take over %lld steps; give a shorter length with --steps or --tokens",
            (long long)high);
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if ((double)taken_until(progress, options, done + middle, unit) >= wanted)
            high = middle;
        else
            low = middle + 1;
    }
    options->steps = done + low;
    return OK;
}

static Status resolve_length(const AutoBasis *basis, Options *options) {
    double epochs = length_in_epochs(basis->given, options);
    if (chosen_of(basis->given, lengths) == IN_TOKENS)
        TRY(steps_for(basis->progress, (double)options->tokens, IN_TOKENS, options));
    else if (chosen_of(basis->given, lengths) == IN_SAMPLES)
        TRY(steps_for(basis->progress, (double)options->run_samples, IN_SAMPLES, options));
    else if (epochs > 0 && basis->rows == UNKNOWN_ROWS)
        options->steps = AUTO;
    else if (epochs > 0)
        TRY(steps_for(basis->progress, epochs * (double)basis->rows, IN_SAMPLES, options));
    if ((double)options->steps * (double)options->global_batch * (double)options->seq_len >
        MAX_TOKENS)
        return fail(ERROR_INPUT,
                    "--steps times --global-batch times --seq-len is over 1e18 tokens");
    return OK;
}

/* Leaves only the value that was given, if any was, and so drops what a checkpoint or a --config
 * has in another unit. */
static void keep_chosen(const Options *given, const char *const *names, int64_t none,
                        const int64_t given_values[RUN_UNITS], int64_t values[RUN_UNITS]) {
    int chosen = chosen_of(given, names);
    if (chosen < RUN_UNITS && given_values[chosen] == none)
        return;
    for (int unit = 0; unit < RUN_UNITS; unit++)
        values[unit] = unit == chosen ? values[unit] : none;
}

/* It is 0 in a plan that does not know the steps. */
static int64_t schedule_length(const Progress *progress, const Options *options, RunUnit unit) {
    return max64(0, taken_until(progress, options, max64(options->steps, 0), unit));
}

/* A warm-up that has no unit of its own takes the decay's. The usual one is a number of steps, so
 * in another unit it is that share of the run. */
static Status resolve_warmup(const AutoBasis *basis, Options *options) {
    RunUnit unit = unit_in_use(options->warmup, AUTO), of_decay = unit_in_use(options->decay, AUTO);
    if (options->warmup[unit] != AUTO)
        return options->decay[of_decay] == AUTO || of_decay == unit
                   ? OK
                   : fail(ERROR_INPUT,
                          "--%s cannot be used with --%s, because a schedule counts in one unit; "
                          "give --%s or --%s",
                          warmups[unit], decays[of_decay], warmups[of_decay], decays[unit]);
    int64_t steps = schedule_length(basis->progress, options, IN_STEPS);
    int64_t length = schedule_length(basis->progress, options, of_decay);
    options->warmup[of_decay] =
        chosen_of(basis->given, warmups) == BY_FRACTION
            ? llround(options->warmup_fraction * (double)length)
            : min64(steps / 20, MAX_AUTO_WARMUP) * (length / max64(steps, 1));
    return OK;
}

Status auto_values_decide(const AutoBasis *basis, Options *options) {
    const Options *given = basis->given;
    if (!lr_schedule_decays((LrScheduleKind)options->schedule)) /* not an earlier schedule's */
        memcpy(options->decay, given->decay, sizeof options->decay);
    keep_chosen(given, ramps, 0, given->batch_ramp, options->batch_ramp);
    keep_chosen(given, warmups, AUTO, given->warmup, options->warmup);
    keep_chosen(given, decays, AUTO, given->decay, options->decay);
    TRY(resolve_length(basis, options));
    TRY(resolve_warmup(basis, options));
    if (options->lr == AUTO)
        options->lr = default_rate(basis->model, basis->progress->from_weights, options);
    if (options->save_every_minutes == AUTO)
        options->save_every_minutes = options->save_every == AUTO ? DEFAULT_SAVE_MINUTES : 0;
    return OK;
}

LrSchedule schedule_settings(const Progress *progress, const Options *options) {
    RunUnit unit = unit_in_use(options->warmup, AUTO);
    return (LrSchedule){.kind = (LrScheduleKind)options->schedule,
                        .lr = options->lr,
                        .min_lr = options->min_lr,
                        .power = options->schedule_power,
                        .origin = progress->schedule_origin,
                        .unit = unit,
                        .length = schedule_length(progress, options, unit),
                        .warmup = options->warmup[unit],
                        .decay = options->decay[unit]};
}
