#include "engine/cli/config/auto_values.h"

#include <math.h>
#include <stdlib.h>

#include "engine/cli/config/settings.h"

enum { DEFAULT_SEQ_LEN = 1024, MAX_AUTO_WARMUP = 1000 };
static const double DEFAULT_SAVE_MINUTES = 30, MAX_STEPS = 1e10, MAX_TOKENS = 1e18;

enum { BY_STEPS, BY_TOKENS, BY_EPOCHS };
static const char *const lengths[] = {"steps", "tokens", "epochs", NULL};
static const char *const warmups[] = {"warmup-steps", "warmup-fraction", NULL};

Status auto_values_check(const Options *given) {
    TRY(options_choose_one(given, lengths, &(int){0}));
    return options_choose_one(given, warmups, &(int){0});
}

/* auto_values_check() has refused a tie. */
static int chosen_of(const Options *given, const char *const *names) {
    int chosen = 0;
    (void)options_choose_one(given, names, &chosen);
    return chosen;
}

double length_in_epochs(const Options *given, const Options *options) {
    int chosen = chosen_of(given, lengths);
    return chosen == BY_EPOCHS ? options->epochs : chosen == BY_STEPS && options->steps == AUTO;
}

int64_t default_seq_len(const ModelConfig *config) {
    return min64(DEFAULT_SEQ_LEN, model_max_length(config));
}

/* 3e-3 at width 128 and 3e-4 at 4096, in two digits. Loaded weights take a tenth of that, but an
 * adapter, which starts from nothing, takes it all. */
static double default_rate(const ModelConfig *config, bool from_weights) {
    double rate = 3e-3 * pow(128 / fmax((double)config->hidden, 128), 2.0 / 3) *
                  (from_weights && !config->lora.rank ? 0.1 : 1);
    return strtod(path_format("%.1e", rate).text, NULL);
}

/* The fewest steps that take `wanted` tokens or samples from the schedule's origin. Those done
 * count at the sizes that they had. */
static Status steps_for(const Progress *progress, double wanted, bool tokens, Options *options) {
    int64_t origin = progress->schedule_origin, done = progress->step, low = 0;
    int64_t high =
        (int64_t)fmin(MAX_STEPS, MAX_TOKENS / (double)(options->global_batch * options->seq_len));
    Phase phase = phase_settings(options);
    phase.first_step = done + 1;
    int64_t (*taken)(const Phase *, int64_t) = tokens ? phase_tokens : phase_samples;
    if (progress->phase_count > 0)
        wanted -= (double)(taken(progress_phase(progress), done + 1) -
                           taken(progress_phase_at(progress, origin + 1), origin + 1));
    if ((double)taken(&phase, done + high + 1) < wanted)
        return fail(
            ERROR_INPUT,
            "the run would take over %lld steps; give a shorter length with --steps or --tokens",
            (long long)high);
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if ((double)taken(&phase, done + middle + 1) >= wanted)
            high = middle;
        else
            low = middle + 1;
    }
    options->steps = done + low;
    return OK;
}

static Status resolve_length(const AutoBasis *basis, Options *options) {
    double epochs = length_in_epochs(basis->given, options);
    if (chosen_of(basis->given, lengths) == BY_TOKENS)
        TRY(steps_for(basis->progress, (double)options->tokens, true, options));
    else if (epochs > 0 && basis->rows == UNKNOWN_ROWS)
        options->steps = AUTO;
    else if (epochs > 0)
        TRY(steps_for(basis->progress, epochs * (double)basis->rows, false, options));
    if ((double)options->steps * (double)options->global_batch * (double)options->seq_len >
        MAX_TOKENS)
        return fail(ERROR_INPUT,
                    "--steps times --global-batch times --seq-len is over 1e18 tokens");

    int64_t length = max64(0, options->steps - basis->progress->schedule_origin);
    if (chosen_of(basis->given, warmups) == 1)
        options->warmup_steps = llround(options->warmup_fraction * (double)length);
    else if (options->warmup_steps == AUTO)
        options->warmup_steps = min64(length / 20, MAX_AUTO_WARMUP);
    return OK;
}

Status auto_values_decide(const AutoBasis *basis, Options *options) {
    TRY(resolve_length(basis, options));
    if (options->lr == AUTO)
        options->lr = default_rate(basis->model, basis->progress->from_weights);
    if (options->save_every_minutes == AUTO)
        options->save_every_minutes = options->save_every == AUTO ? DEFAULT_SAVE_MINUTES : 0;
    if (!lr_schedule_decays((LrScheduleKind)options->schedule))
        options->decay_steps = basis->given->decay_steps; /* not an earlier schedule's */
    return OK;
}
