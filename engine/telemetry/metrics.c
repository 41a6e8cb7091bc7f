#include "engine/telemetry/metrics.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/telemetry/lines.h"
#include "engine/telemetry/tensorboard.h"

Status metrics_open(Metrics *metrics, const RunFacts *facts, const MetricsStart *start) {
    *metrics = (Metrics){.facts = *facts};
    return lines_open(&metrics->lines, start->folder, start->kept[IN_STEPS], start->aside.text);
}

/* As config.yaml has them, indented so that Markdown leaves them as they are. */
static void add_configuration(Metrics *metrics, int64_t step) {
    json_t *settings = json_deep_copy(metrics->facts.settings), *value;
    char *text = memory_format("%s", "");
    const char *name;
    json_object_foreach(settings, name, value) {
        char *shown = json_is_real(value)
                          ? memory_format("%s", digits_of(json_real_value(value)).text)
                          : json_dumps(value, JSON_ENCODE_ANY);
        char *longer = memory_format("%s    %s: %s\n", text, name, shown);
        free(shown);
        free(text);
        text = longer;
    }
    tensorboard_add_text(&metrics->events[IN_STEPS], step, "config", text);
    free(text);
    json_decref(settings);
}

static Status open_tensorboard(Metrics *metrics, const MetricsStart *start) {
    const char *elsewhere = metrics->facts.wanted.tensorboard_dir;
    Path folder =
        elsewhere ? path_format("%s", elsewhere) : path_join(start->folder, "tensorboard");
    TRY(tensorboard_open(&metrics->events[IN_STEPS], folder.text, start->kept[IN_STEPS] + 1));
    add_configuration(metrics, start->launch.step + 1);
    for (RunUnit axis = IN_SAMPLES; axis < RUN_UNITS; axis++)
        TRY(tensorboard_open(&metrics->events[axis],
                             path_join(folder.text, run_unit_name(axis)).text,
                             start->kept[axis] + 1));
    return OK;
}

void metrics_begin(Metrics *metrics, const MetricsStart *start) {
    if (metrics->facts.wanted.tensorboard && open_tensorboard(metrics, start) != OK)
        log_warning("%s; training goes on without TensorBoard's events", error_message());
    if (mllog_open(&metrics->mllog, &metrics->facts, &start->launch) != OK)
        log_warning("%s; training goes on without MLPerf's events", error_message());
}

/* Against samples and tokens go only the values that say how well the model learns. */
static void add_scalars(Journal *events, int64_t at, const Values *values, RunUnit axis) {
    Scalar *scalars = NEW(Scalar, values->count);
    int count = 0;
    for (const Value *value = values->items; value < values->items + values->count; value++) {
        bool of_learning = value->is_score || strcmp(value->group, "train") == 0;
        if (axis != IN_STEPS && !(of_learning && value->type == VALUE_REAL))
            continue;
        snprintf(scalars[count].tag, sizeof scalars->tag, "%s%s%s/%s", value->group,
                 axis == IN_STEPS ? "" : "_by_", axis == IN_STEPS ? "" : run_unit_name(axis),
                 value->name);
        scalars[count++].value = (float)value->number;
    }
    tensorboard_add_scalars(events, at, scalars, count);
    free(scalars);
}

/* At the end of the report's step. */
static void add_curves(Metrics *metrics, const StepReport *report, const Values *values) {
    const int64_t at[RUN_UNITS] = {report->step, report->samples, report->tokens};
    for (RunUnit axis = 0; axis < RUN_UNITS; axis++)
        add_scalars(&metrics->events[axis], at[axis], values, axis);
}

void metrics_add_initial(Metrics *metrics, const Score *scores, int count) {
    Values values = score_values(scores, count);
    add_curves(metrics, &(StepReport){0}, &values);
    free(values.items);
    for (const Score *score = scores; score < scores + count; score++) {
        display_score(score, 0);
        LastScore *kept = &APPEND(metrics->initial, metrics->initial_count);
        *kept = (LastScore){.loss = score->loss};
        snprintf(kept->key, sizeof kept->key, "initial_%s", score->key);
    }
}

static void add_line(Metrics *metrics, const StepReport *report) {
    Values values = report_values(report, &metrics->facts);
    for (int i = 0; report->step == 1 && i < metrics->initial_count; i++)
        APPEND(values.items, values.count) =
            (Value){metrics->initial[i].key, "loss", VALUE_REAL, metrics->initial[i].loss, true};
    lines_add(&metrics->lines, report->step, &values);
    free(values.items);
}

void metrics_add(Metrics *metrics, const StepReport *report) {
    add_line(metrics, report);
    Values values = report_values(report, &metrics->facts);
    add_curves(metrics, report, &values);
    free(values.items);
    if (report->state.targets == 0)
        log_warning("step %lld was skipped: all its targets are masked, or cut off by its length",
                    (long long)report->step);
    else if (report->state.overflowed)
        log_info("step %lld was skipped: its gradients overflowed fp16 at a loss scale of %g",
                 (long long)report->step, report->state.used_loss_scale);
    else if (report->state.skip)
        log_warning(
            "step %lld was skipped: its loss is %g and its gradient norm %g (%lld skipped so far)",
            (long long)report->step, report->state.loss, report->state.gradient_norm,
            (long long)report->state.skipped_steps);
    Tally interval;
    bool ended = display_step(&metrics->display, report, &metrics->facts, &interval);
    mllog_add(&metrics->mllog, report, ended ? &interval : NULL);
}

void metrics_add_late(Metrics *metrics, const StepReport *report) {
    Values values = score_values(report->scores, report->score_count);
    lines_amend(&metrics->lines, report->step, &values);
    add_curves(metrics, report, &values);
    free(values.items);
    display_scores(&metrics->display, report);
    mllog_add(&metrics->mllog, report, NULL);
}

void metrics_flush(Metrics *metrics) {
    for (RunUnit axis = 0; axis < RUN_UNITS; axis++)
        journal_flush(&metrics->events[axis]);
    journal_flush(&metrics->lines);
}

void metrics_finish(Metrics *metrics, bool success, double initial_loss) {
    display_summary(&metrics->display, &metrics->facts, initial_loss);
    mllog_finish(&metrics->mllog, success);
}

void metrics_close(Metrics *metrics) {
    journal_close(&metrics->lines);
    for (RunUnit axis = 0; axis < RUN_UNITS; axis++)
        journal_close(&metrics->events[axis]);
    mllog_close(&metrics->mllog);
    display_free(&metrics->display);
    free(metrics->initial);
}
