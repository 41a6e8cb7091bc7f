#include "engine/cli/inspect/run_summary.h"

#include <stdio.h>
#include <string.h>

#include "base/escape.h"
#include "base/log.h"
#include "checkpoint/sharded/catalog.h"
#include "engine/cli/inspect/report.h"
#include "engine/telemetry/history.h"

enum { LISTED_STEPS = 6, CURVE_ROWS = 8 };

static void print_checkpoints(const json_t *list, int *valid) {
    long long bytes = 0;
    bool verified = true;
    Path steps = {""};
    *valid = 0;
    for (size_t i = json_array_size(list); i-- > 0;) {
        const json_t *entry = json_array_get(list, i);
        if (json_present(entry, "damage")) {
            print_line("%s: DAMAGED: %s", report_text(entry, "path"), report_text(entry, "damage"));
            continue;
        }
        bytes += report_number(entry, "stored_bytes");
        verified &= json_is_true(json_object_get(entry, "verified"));
        if (++*valid <= LISTED_STEPS)
            steps = path_format("%s%s %lld", steps.text, *valid > 1 ? "," : "",
                                report_number(entry, "step"));
    }
    if (*valid > LISTED_STEPS)
        steps = path_format("%s and %d earlier", steps.text, *valid - LISTED_STEPS);
    if (*valid == 0)
        print_line("no %scheckpoints", json_array_size(list) ? "valid " : "");
    else
        print_line("checkpoints of step%s%s: %s%s; --details lists what they hold",
                   *valid > 1 ? "s" : "", steps.text, figure_bytes(bytes).text,
                   verified ? ", verified" : "");
}

static bool is_in_state(const json_t *report, const char *state) {
    return strcmp(report_text(json_object_get(report, "status"), "state"), state) == 0;
}

/* What lies at the target before the end is not this run's export. */
static void print_export(const json_t *report) {
    const char *run = report_text(report, "path"), *target = report_text(report, "export");
    Path best = path_join(catalog_of(run).text, BEST_LINK), step;
    if (*target && !is_in_state(report, "finished"))
        print_line("export: %s, once the run has finished", target);
    else if (*target && path_exists(target))
        print_line("export: %s", target);
    else if (*target)
        print_line("export: %s is not there%s; the same command makes it", target,
                   *target == '/' || path_is_url(target) ? "" : ", as seen from this folder");
    else if (catalog_follow(best.text, &step) == OK && path_exists(step.text))
        print_line("to export the best step: tessera export %s --out DIR",
                   shell_quoted(best.text).text);
    else
        print_line("to export it: tessera export %s --out DIR", shell_quoted(run).text);
}

static bool is_of_encoder(const json_t *report) {
    const json_t *list = json_object_get(report, "checkpoints");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_present(json_array_get(list, i), "encoder"))
            return true;
    return false;
}

static void print_next(const json_t *report, bool has_checkpoint) {
    const char *run = report_text(report, "path");
    if (has_checkpoint) {
        print_export(report);
        if (is_of_encoder(report))
            print_line("to try it: tessera eval --model %s --data PATH", shell_quoted(run).text);
        else
            print_line(
                "to try it: tessera generate --model %s --prompt TEXT, with --chat for a chat",
                shell_quoted(run).text);
    }
    if (is_in_state(report, "running") && !json_is_true(json_object_get(report, "died")))
        print_line("to save and stop: touch %s", shell_quoted(path_join(run, "stop").text).text);
    else if (is_in_state(report, "stopped") || is_in_state(report, "interrupted"))
        printf("to go on: run the same command again\n");
    else if (is_in_state(report, "failed"))
        printf("to go on: mend the cause, and run the same command again\n");
}

void run_summary_print_base(const json_t *checkpoint) {
    const json_t *compression = json_object_get(checkpoint, "compression");
    if (json_is_true(json_object_get(compression, "begun")))
        print_line("it is compressed, as eval and export give it: %s",
                   report_text(compression, "text"));
    else if (compression)
        print_line("it is not compressed yet: step %lld is before --compress-from",
                   report_number(checkpoint, "step"));
    if (json_present(checkpoint, "lora_rank"))
        printf(
            "it trains a LoRA adapter of rank %lld; export merges that, or with --format adapter "
            "writes it for PEFT\n",
            report_number(checkpoint, "lora_rank"));
    if (json_present(checkpoint, "base"))
        print_line("its frozen weights are in %s, which must be kept",
                   report_text(checkpoint, "base"));
    const json_t *companion = json_object_get(checkpoint, "companion");
    if (companion)
        print_line("its %s is in %s, which a resume needs", report_text(companion, "role"),
                   report_text(companion, "path"));
}

void run_summary_print(const json_t *report) {
    int valid;
    const json_t *list = json_object_get(report, "checkpoints");
    print_checkpoints(list, &valid);
    run_summary_print_base(json_array_get(list, json_array_size(list) - 1));
    print_next(report, valid > 0);
    history_print_curve(json_object_get(report, "metrics"), CURVE_ROWS);
}
