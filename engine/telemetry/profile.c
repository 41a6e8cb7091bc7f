#include "engine/telemetry/profile.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "shard/cluster/agreement.h"

/* 0 if there is no number. */
static int64_t read_step(const char **text) {
    char *end = (char *)*text;
    int64_t step = isdigit((unsigned char)**text) ? strtoll(*text, &end, 10) : 0;
    *text = end;
    return step;
}

Status profile_parse(const char *text, int64_t steps, ProfileRange *range) {
    const char *at = text;
    *range = (ProfileRange){0};
    if (!at)
        return OK;
    range->first = range->last = read_step(&at);
    if (*at == ':') {
        at++;
        range->last = read_step(&at);
    }
    if (*at || range->first < 1 || range->last < range->first)
        return fail(
            ERROR_INPUT,
            "--profile is '%s'; give a first and a last step, counted from 1, such as 10:12", text);
    if (steps != AUTO && range->first > steps)
        return fail(ERROR_INPUT, "--profile %s begins after the run's last step, %lld", text,
                    (long long)steps);
    return OK;
}

static void capture(const Profile *profile, bool on) {
    Device *device = profile->timeline->device;
    if (device->backend->capture)
        device->backend->capture(device, on);
}

Status profile_before_step(Profile *profile, int64_t step) {
    if (profile->open || step < profile->range.first || step > profile->range.last)
        return OK;
    /* The trace's time is the wall clock's, from when the earliest rank got here. */
    int64_t negated_microseconds = -(int64_t)(clock_wall() * 1e6);
    TRY(agree_on_maximum(profile->control, "the profile", &negated_microseconds, 1));
    trace_open(&profile->trace, profile->folder.text, control_membership(profile->control)->rank);
    profile->range.first = step;
    profile->open = true;
    capture(profile, true);
    return timeline_begin_trace(profile->timeline, &profile->trace,
                                clock_wall() + (double)negated_microseconds / 1e6,
                                profile->range.last);
}

void profile_note_step(Profile *profile, int64_t step, double seconds, const RankStats *stats) {
    if (!profile->open || step < profile->range.first)
        return;
    profile->seconds += seconds;
    profile->busiest_bubble += stats->seconds[COST_BUBBLE];
    profile->mean_bubble += stats->mean_bubble_seconds;
}

static void log_bubble(const Profile *profile) {
    if (profile->mean_bubble > 0)
        log_info("profile: the pipeline's bubble took %.1f%% of those steps on the busiest rank, "
                 "and %.1f%% on average over the ranks",
                 100 * profile->busiest_bubble / profile->seconds,
                 100 * profile->mean_bubble / profile->seconds);
}

Status profile_after_step(Profile *profile, int64_t step, bool last) {
    if (!profile->open || (step < profile->range.last && !last))
        return OK;
    const Membership *self = control_membership(profile->control);
    Path name = path_format("steps-%lld-%lld.json", (long long)profile->range.first,
                            (long long)max64(step, profile->range.first));
    TRY(timeline_end_trace(profile->timeline));
    capture(profile, false);
    profile->open = false;
    Failure outcome;
    TRY(agree_on_outcome(profile->control, "the profile", trace_close(&profile->trace), &outcome));
    if (self->rank != 0)
        return OK;
    if (failure_raise(&outcome) == OK &&
        trace_join(profile->folder.text, self->size, name.text) == OK)
        log_info("profile: %s, which ui.perfetto.dev opens",
                 path_join(profile->folder.text, name.text).text);
    else
        log_warning("there is no profile: %s; training goes on", error_message());
    log_bubble(profile);
    trace_remove_parts(profile->folder.text, self->size);
    return OK;
}

void profile_close(Profile *profile) {
    if (profile->trace.part)
        fclose(profile->trace.part);
    profile->trace.part = NULL;
}
