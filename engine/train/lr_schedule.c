#include "engine/train/lr_schedule.h"

#include <math.h>

static const double USUAL_WSD_SHARE = 0.1;

/* What is left of the way from the peak to the floor, at `progress` from 0 to 1 through the decay.
 */
static double left_at(const Options *options, double progress) {
    switch (options->schedule) {
    case SCHEDULE_CONSTANT: return 1;
    case SCHEDULE_COSINE: return (1 + cos(M_PI * progress)) / 2;
    case SCHEDULE_POLYNOMIAL: return pow(1 - progress, options->schedule_power);
    default: return 1 - progress;
    }
}

/* At `t` steps of `length`, counted from 1. */
static double rate_at(const Options *options, double length, double t) {
    double warmup = (double)options->warmup_steps, peak = options->lr, least = options->min_lr;
    if (t <= warmup)
        return peak * t / warmup;
    if (options->schedule == SCHEDULE_INVERSE_SQRT)
        return fmax(least, peak * sqrt(fmax(warmup, 1) / t));

    bool at_end = options->schedule == SCHEDULE_WSD;
    double decay = options->decay_steps != AUTO ? (double)options->decay_steps
                   : at_end                     ? ceil(USUAL_WSD_SHARE * length)
                                                : length - warmup;
    double start = at_end ? fmax(warmup, length - decay) : warmup;
    double progress = fmin(fmax((t - start) / (at_end ? length - start : decay), 0), 1);
    if (options->schedule == SCHEDULE_EXPONENTIAL)
        return peak * pow(least / peak, progress);
    double left = left_at(options, progress);
    return left == 1 ? peak : least + (peak - least) * left;
}

/* A step at a rate of 0 learns nothing, and a short run has few steps to spare. */
double schedule_rate(const Options *options, int64_t origin, int64_t step) {
    double t = (double)(step - origin), length = (double)(options->steps - origin);
    double rate = rate_at(options, length, t);
    bool first_zero = rate == 0 && (t == 1 || rate_at(options, length, t - 1) > 0);
    return first_zero ? rate_at(options, length, t - 0.5) : rate;
}

bool schedule_ends_at_zero(const Options *options) {
    return options->lr > 0 && rate_at(options, (double)options->steps, (double)options->steps) == 0;
}

bool schedule_decays(const Options *options) {
    return options->schedule != SCHEDULE_CONSTANT && options->schedule != SCHEDULE_INVERSE_SQRT;
}

Status schedule_check(const Options *options) {
    if (options->min_lr > options->lr)
        return fail(ERROR_INPUT, "--min-lr %g is above --lr %g", options->min_lr, options->lr);
    if (options->schedule == SCHEDULE_EXPONENTIAL && options->min_lr == 0)
        return fail(ERROR_INPUT, "--schedule exponential never reaches 0; give it a --min-lr");
    if (options->decay_steps != AUTO && !schedule_decays(options))
        return fail(ERROR_INPUT, "--decay-steps has no effect on --schedule %s",
                    option_choice("schedule", options->schedule).text);
    return OK;
}
