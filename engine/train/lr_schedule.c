#include "engine/train/lr_schedule.h"

#include <math.h>

static const double USUAL_WSD_SHARE = 0.1;

/* What is left of the way from the peak to the floor, at `progress` from 0 to 1 through the decay.
 */
static double left_at(const LrSchedule *schedule, double progress) {
    switch (schedule->kind) {
    case SCHEDULE_CONSTANT: return 1;
    case SCHEDULE_COSINE: return (1 + cos(M_PI * progress)) / 2;
    case SCHEDULE_POLYNOMIAL: return pow(1 - progress, schedule->power);
    default: return 1 - progress;
    }
}

static double rate_at(const LrSchedule *schedule, double t) {
    double length = (double)schedule->length;
    double warmup = (double)schedule->warmup, peak = schedule->lr, least = schedule->min_lr;
    if (t <= warmup)
        return peak * t / warmup;
    if (schedule->kind == SCHEDULE_INVERSE_SQRT)
        return fmax(least, peak * sqrt(fmax(warmup, 1) / t));

    bool at_end = schedule->kind == SCHEDULE_WSD;
    double decay = schedule->decay != AUTO ? (double)schedule->decay
                   : at_end                ? ceil(USUAL_WSD_SHARE * length)
                                           : length - warmup;
    double start = at_end ? fmax(warmup, length - decay) : warmup;
    double progress = fmin(fmax((t - start) / (at_end ? length - start : decay), 0), 1);
    if (schedule->kind == SCHEDULE_EXPONENTIAL)
        return peak * pow(least / peak, progress);
    double left = left_at(schedule, progress);
    return left == 1 ? peak : least + (peak - least) * left;
}

/* A step at a rate of 0 learns nothing, and a short run has few steps to spare. */
double lr_schedule_rate(const LrSchedule *schedule, int64_t before, int64_t after) {
    double rate = rate_at(schedule, (double)after);
    if (rate > 0 || (before > 0 && rate_at(schedule, (double)before) == 0))
        return rate;
    double end = (double)after; /* or where, within the step, the decay ends */
    if (schedule->kind != SCHEDULE_WSD && schedule->decay != AUTO)
        end = fmin(end, (double)(schedule->warmup + schedule->decay));
    return rate_at(schedule, ((double)before + end) / 2);
}

bool lr_schedule_ends_at_zero(const LrSchedule *schedule) {
    return schedule->lr > 0 && rate_at(schedule, (double)schedule->length) == 0;
}

bool lr_schedule_decays(LrScheduleKind kind) {
    return kind != SCHEDULE_CONSTANT && kind != SCHEDULE_INVERSE_SQRT;
}

Status lr_schedule_check(const LrSchedule *schedule) {
    if (schedule->min_lr > schedule->lr)
        return fail(ERROR_INPUT, "--min-lr %g is above --lr %g", schedule->min_lr, schedule->lr);
    if (schedule->kind == SCHEDULE_EXPONENTIAL && schedule->min_lr == 0)
        return fail(ERROR_INPUT, "--schedule exponential never reaches 0; give it a --min-lr");
    return OK;
}
