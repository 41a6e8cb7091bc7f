#include "engine/telemetry/mllog.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"

#define POINT "POINT_IN_TIME"
#define START "INTERVAL_START"
#define END "INTERVAL_END"

/* It owns its value and metadata, either of which may be NULL. */
typedef struct {
    const char *type, *key;
    json_t *value, *metadata;
    double time; /* 0 for now */
} Entry;

static void emit(Mllog *mllog, Entry entry) {
    json_t *event = json_pack("{s:s, s:I, s:s, s:s, s:o?, s:o}", "namespace", "", "time_ms",
                              (json_int_t)(1e3 * (entry.time > 0 ? entry.time : clock_wall())),
                              "event_type", entry.type, "key", entry.key, "value", entry.value,
                              "metadata", entry.metadata ? entry.metadata : json_object());
    char *text = json_dumps(event, 0), *line = memory_format(":::MLLOG %s\n", text);
    if (mllog->journal.file.path) {
        journal_add(&mllog->journal, line, (int64_t)strlen(line));
    } else {
        fputs(line, stdout);
        fflush(stdout);
    }
    free(line);
    free(text);
    json_decref(event);
}

/* BERT's rules count its "epochs" in samples. */
static json_t *position(const Mllog *mllog) {
    return json_pack("{s:I, s:I, s:o*}", "step", (json_int_t)mllog->step, "samples_count",
                     (json_int_t)mllog->samples, "epoch_num",
                     mllog->is_bert ? json_integer(mllog->samples) : NULL);
}

static void emit_edge(Mllog *mllog, const char *type, const char *key, double time) {
    emit(mllog, (Entry){type, key, .metadata = position(mllog), .time = time});
}

static void emit_point(Mllog *mllog, const char *key, json_t *value) {
    emit(mllog, (Entry){POINT, key, .value = value});
}

/* One that is left at auto is not in force. */
static void emit_setting(Mllog *mllog, const RunFacts *facts, const char *key, const char *option) {
    json_t *value = json_object_get(facts->settings, option);
    if (!json_is_string(value) || strcmp(json_string_value(value), "auto") != 0)
        emit_point(mllog, key, json_incref(value));
}

/* Beside Muon they are those of the tensors that take AdamW. */
static void emit_optimizer(Mllog *mllog, const RunFacts *facts) {
    static const struct {
        const char *adamw, *lamb, *option;
    } settings[] = {{"opt_adamw_beta_1", "opt_lamb_beta_1", "beta1"},
                    {"opt_adamw_beta_2", "opt_lamb_beta_2", "beta2"},
                    {"opt_adamw_epsilon", "opt_lamb_epsilon", "eps"},
                    {"opt_adamw_weight_decay", "opt_lamb_weight_decay_rate", "weight-decay"}};
    bool is_lamb = strcmp(facts->optimizer, "lamb") == 0;
    for (int i = 0; i < COUNT_OF(settings); i++)
        emit_setting(mllog, facts, is_lamb ? settings[i].lamb : settings[i].adamw,
                     settings[i].option);
    emit_point(mllog, "opt_name", json_string(facts->optimizer));
}

static void emit_settings(Mllog *mllog, const RunFacts *facts, int64_t micro_batches) {
    static const struct {
        const char *key, *option;
    } settings[] = {{"seed", "seed"},
                    {"global_batch_size", "global-batch"},
                    {"max_sequence_length", "seq-len"},
                    {"opt_base_learning_rate", "lr"},
                    {"opt_end_learning_rate", "min-lr"},
                    {"opt_learning_rate_warmup_steps", "warmup-steps"},
                    {"opt_learning_rate_warmup_samples", "warmup-samples"},
                    {"opt_learning_rate_warmup_tokens", "warmup-tokens"},
                    {"opt_learning_rate_training_steps", "steps"},
                    {"opt_learning_rate_decay_schedule", "schedule"},
                    {"opt_gradient_clip_norm", "grad-clip"},
                    {"target_accuracy", "target-accuracy"},
                    {"target_loss", "target-loss"}};
    for (int i = 0; i < COUNT_OF(settings); i++)
        emit_setting(mllog, facts, settings[i].key, settings[i].option);
    emit_optimizer(mllog, facts);
    emit_point(mllog, "gradient_accumulation_steps", json_integer(micro_batches));
}

/* Nothing here drops the host's caches, so the log says that they were not cleared. */
static void emit_benchmark(Mllog *mllog, const MllogStart *start) {
    emit_point(mllog, "submission_benchmark", json_string("bert"));
    emit_point(mllog, "submission_division", json_string("open"));
    emit_point(mllog, "cache_clear", json_false());
    emit_point(mllog, "train_samples", json_integer(start->train_samples));
    emit_point(mllog, "eval_samples", json_integer(start->eval_samples));
}

Status mllog_open(Mllog *mllog, const RunFacts *facts, const MllogStart *start) {
    const char *path = facts->wanted.mllog;
    *mllog = (Mllog){.is_bert = start->is_bert, .step = start->step, .samples = start->samples};
    if (!path)
        return OK;
    if (strcmp(path, "-") != 0) {
        TRY(folder_create(path_parent(path).text));
        TRY(journal_open(&mllog->journal, path));
    }
    mllog->on = mllog->in_block = true;
    emit(mllog, (Entry){START, "init_start", .time = start->launched});
    if (start->is_bert)
        emit_benchmark(mllog, start);
    emit_settings(mllog, facts, start->micro_batches);
    emit(mllog, (Entry){END, .key = "init_stop"});
    emit_edge(mllog, START, "run_start", 0);
    emit_edge(mllog, START, "block_start", 0);
    return OK;
}

void mllog_begin_evaluation(Mllog *mllog) {
    mllog->step_ended = clock_wall();
}

/* A real that is not finite becomes null. */
static void emit_scores(Mllog *mllog, const StepReport *report) {
    emit_edge(mllog, END, "block_stop", mllog->step_ended);
    emit_edge(mllog, START, "eval_start", mllog->step_ended);
    for (const Score *score = report->scores; score < report->scores + report->score_count;
         score++) {
        emit(mllog, (Entry){POINT, path_format("%s_loss", score->key).text, json_real(score->loss),
                            position(mllog), 0});
        emit(mllog, (Entry){POINT, path_format("%s_accuracy", score->key).text,
                            json_real(score->accuracy), position(mllog), 0});
    }
    mllog->evaluation_ended = clock_wall();
    emit_edge(mllog, END, "eval_stop", mllog->evaluation_ended);
    mllog->in_block = false;
}

void mllog_add(Mllog *mllog, const StepReport *report, const Tally *interval) {
    if (!mllog->on)
        return;
    if (!mllog->in_block)
        emit_edge(mllog, START, "block_start", mllog->evaluation_ended);
    mllog->in_block = true;
    mllog->step = report->step;
    mllog->samples = report->samples;
    if (interval) {
        json_t *means =
            json_pack("{s:o?, s:o?}", "train_loss",
                      json_real(interval->loss / (double)interval->trained_steps),
                      "tokens_per_second", json_real(interval->tokens / interval->seconds));
        emit(mllog, (Entry){POINT, "tracked_stats", means, position(mllog),
                            report->score_count > 0 ? mllog->step_ended : 0});
    }
    if (report->score_count > 0)
        emit_scores(mllog, report);
}

void mllog_finish(Mllog *mllog, bool success) {
    if (!mllog->on)
        return;
    if (mllog->in_block)
        emit_edge(mllog, END, "block_stop", 0);
    json_t *metadata = position(mllog);
    json_object_set_new(metadata, "status", json_string(success ? "success" : "aborted"));
    emit(mllog, (Entry){END, "run_stop", .metadata = metadata});
    mllog->on = false;
}

void mllog_close(Mllog *mllog) {
    mllog_finish(mllog, false);
    journal_close(&mllog->journal);
}
