#include "engine/run/resume/progress.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "engine/run/files/lineage.h"
#include "models/config/config_json.h"

/* Bounds that keep every product of counts inside 64 bits. */
#define MAX_COUNT ((int64_t)1 << 60)
#define MAX_SIZE ((int64_t)1 << 24)

enum { LEGACY_DATA_VERSION = 1, DATA_VERSION = 2 };

void progress_begin(Progress *progress, uint64_t run_id, bool from_weights) {
    *progress = (Progress){.run_id = run_id,
                           .from_weights = from_weights,
                           .branches = json_array(),
                           .lineage = json_array()};
}

void progress_free(Progress *progress) {
    for (int i = 0; i < progress->phase_count; i++)
        phase_free(&progress->phases[i]);
    free(progress->phases);
    json_decref(progress->branches);
    json_decref(progress->lineage);
    *progress = (Progress){0};
}

static Status source_from_json(const json_t *json, int64_t seq_len, PhaseSource *source) {
    const char *path = NULL;
    TRY(json_optional_string(json, "path", &path));
    source->path = memory_format("%s", path ? json_bytes_value(json_object_get(json, "path")) : "");
    TRY(json_need_hex(json, "fingerprint", &source->fingerprint));
    TRY(json_need_integer(json, "tokens", 1, MAX_COUNT, &source->tokens));
    source->rows = max64((source->tokens - 1) / seq_len, 1);
    TRY(json_optional_integer(json, "rows", 1, MAX_COUNT / seq_len, &source->rows));
    TRY(json_optional_integer(json, "block", 1, MAX_SIZE, &source->block));
    TRY(json_optional_number(json, "weight", 0, 1e18, &source->weight));
    return json_need_integer(json, "counter", 0, MAX_COUNT / seq_len, &source->counter);
}

static Status ramp_from_json(const json_t *json, int64_t full, Ramp *ramp) {
    if (!json)
        return OK;
    TRY(json_need_integer(json, "from", 1, full, &ramp->from));
    for (RunUnit unit = 0; unit < RUN_UNITS; unit++)
        if (json_present(json, run_unit_name(unit)))
            ramp->unit = unit;
    return json_need_integer(json, run_unit_name(ramp->unit), 1, MAX_COUNT / RAMP_STAGES,
                             &ramp->length);
}

static json_t *ramp_to_json(Ramp ramp) {
    return ramp.length ? json_pack("{s:I, s:I}", "from", (json_int_t)ramp.from,
                                   run_unit_name(ramp.unit), (json_int_t)ramp.length)
                       : NULL;
}

static bool is_legacy(const json_t *phase) {
    return json_integer_value(json_object_get(phase, "data_version")) <= LEGACY_DATA_VERSION;
}

bool progress_is_legacy(const json_t *manifest) {
    const json_t *phases = json_object_get(manifest, "phases");
    return is_legacy(json_array_get(phases, json_array_size(phases) - 1));
}

ModelOrigin progress_origin(const json_t *manifest) {
    ModelOrigin origin = {0};
    (void)json_need_hex(manifest, "model_fingerprint", &origin.fingerprint);
    (void)json_need_hex(manifest, "model_run_id", &origin.run_id);
    return origin;
}

static Status phase_from_json(const json_t *json, int64_t step, Phase *phase) {
    const json_t *sources = json_object_get(json, "sources");
    TRY(json_need_integer(json, "first_step", 1, step + 1, &phase->first_step));
    TRY(json_need_integer(json, "seq_len", 1, MAX_SIZE, &phase->seq_len));
    TRY(json_need_integer(json, "global_batch", 1, MAX_SIZE, &phase->global_batch));
    TRY(json_need_integer(json, "seed", 0, INT64_MAX, &phase->seed));
    TRY(json_optional_boolean(json, "shuffle", &phase->shuffle));
    TRY(json_optional_boolean(json, "unpacked", &phase->unpacked));
    TRY(json_optional_integer(json, "data_version", 1, DATA_VERSION, &(int64_t){0}));
    phase->legacy = is_legacy(json);
    TRY(json_need_integer(json, "tokens_before", 0, MAX_COUNT, &phase->tokens));
    phase->samples = phase->tokens / phase->seq_len;
    TRY(json_optional_integer(json, "samples_before", 0, MAX_COUNT, &phase->samples));
    TRY(ramp_from_json(json_present(json, "batch_ramp"), phase->global_batch, &phase->batch_ramp));
    TRY(ramp_from_json(json_present(json, "seq_len_ramp"), phase->seq_len, &phase->length_ramp));
    if (step > MAX_COUNT / (phase->seq_len * phase->global_batch))
        return fail(ERROR_INPUT, "a phase has more tokens than can be counted");
    bool weighted = false;
    for (size_t i = 0; i < json_array_size(sources); i++) {
        APPEND(phase->sources, phase->source_count) = (PhaseSource){0};
        TRY(source_from_json(json_array_get(sources, i), phase->seq_len, &phase->sources[i]));
        weighted |= phase->sources[i].weight > 0;
    }
    if (!weighted)
        return fail(ERROR_INPUT, "a phase must have a source of data with a weight");
    phase_weigh(phase);
    return OK;
}

static json_t *phase_to_json(const Phase *phase) {
    json_t *sources = json_array();
    for (const PhaseSource *source = phase->sources; source < phase->sources + phase->source_count;
         source++)
        json_array_append_new(
            sources,
            json_pack("{s:o, s:o, s:I, s:I, s:f, s:I, s:o*}", "path", json_bytes(source->path),
                      "fingerprint", json_hex(source->fingerprint), "tokens",
                      (json_int_t)source->tokens, "rows", (json_int_t)source->rows, "weight",
                      source->weight, "counter", (json_int_t)source->counter, "block",
                      source->block ? json_integer(source->block) : NULL));
    return json_pack("{s:I, s:I, s:I, s:I, s:b, s:I, s:I, s:o*, s:o*, s:i, s:o, s:o*}",
                     "first_step", (json_int_t)phase->first_step, "seq_len",
                     (json_int_t)phase->seq_len, "global_batch", (json_int_t)phase->global_batch,
                     "seed", (json_int_t)phase->seed, "shuffle", phase->shuffle, "tokens_before",
                     (json_int_t)phase->tokens, "samples_before", (json_int_t)phase->samples,
                     "batch_ramp", ramp_to_json(phase->batch_ramp), "seq_len_ramp",
                     ramp_to_json(phase->length_ramp), "data_version",
                     phase->legacy ? LEGACY_DATA_VERSION : DATA_VERSION, "sources", sources,
                     "unpacked", phase->unpacked ? json_true() : NULL);
}

static Status loss_scale_from_json(const json_t *json, LossScale *scale) {
    double value = 0;
    int64_t good_steps = 0;
    bool found = false;
    TRY(json_optional_number(json, "value", FLT_MIN, FLT_MAX, &value));
    TRY(json_optional_integer(json, "good_steps", 0, LOSS_SCALE_GROWTH_STEPS - 1, &good_steps));
    TRY(json_optional_boolean(json, "found", &found));
    *scale = (LossScale){(float)value, (int32_t)good_steps, found};
    return OK;
}

static json_t *loss_scale_to_json(const LossScale *scale) {
    return json_pack("{s:f, s:i, s:b}", "value", (double)scale->value, "good_steps",
                     (int)scale->good_steps, "found", (int)scale->found);
}

static Status watch_from_json(const json_t *manifest, Progress *progress) {
    const json_t *norms = json_object_get(manifest, "gradient_norms"),
                 *scores = json_present(manifest, "evaluation");
    StepState *counts = &progress->counts;
    ScoreRecord *record = &progress->record;
    TRY(json_optional_integer(norms, "spikes", 0, progress->step, &counts->spikes));
    TRY(json_optional_integer(norms, "averaged", 0, progress->step, &counts->averaged));
    TRY(json_optional_number(norms, "typical", 0, DBL_MAX, &counts->typical_norm));
    TRY(json_optional_integer(norms, "skipped_in_a_row", 0, progress->step,
                              &progress->skipped_in_a_row));
    TRY(error_context(
        loss_scale_from_json(json_object_get(manifest, "loss_scale"), &counts->loss_scale),
        "loss_scale"));
    TRY(json_optional_boolean(manifest, "evaluation_owed", &progress->evaluation_owed));
    if (!scores)
        return OK;
    TRY(json_need_hex(scores, "fingerprint", &record->fingerprint));
    TRY(json_need_integer(scores, "step", 0, progress->step, &record->step));
    TRY(json_need_integer(scores, "best_step", 0, progress->step, &record->best_step));
    TRY(json_optional_number(scores, "loss", -DBL_MAX, DBL_MAX, &record->loss));
    TRY(json_optional_number(scores, "accuracy", 0, 1, &record->accuracy));
    record->has_initial = json_present(scores, "initial_loss");
    TRY(json_optional_number(scores, "initial_loss", -DBL_MAX, DBL_MAX, &record->initial_loss));
    return json_optional_number(scores, "best_loss", -DBL_MAX, DBL_MAX, &record->best_loss);
}

static json_t *record_to_json(const ScoreRecord *record) {
    if (record->step == 0 && record->best_step == 0 && !record->has_initial)
        return NULL;
    return json_pack("{s:o, s:I, s:f, s:f, s:I, s:f, s:o*}", "fingerprint",
                     json_hex(record->fingerprint), "step", (json_int_t)record->step, "loss",
                     record->loss, "accuracy", record->accuracy, "best_step",
                     (json_int_t)record->best_step, "best_loss", record->best_loss, "initial_loss",
                     record->has_initial ? json_real(record->initial_loss) : NULL);
}

json_t *progress_evaluation_to_json(const Progress *progress) {
    return json_pack("{s:o?, s:o?}", "evaluation", record_to_json(&progress->record),
                     "evaluation_owed", progress->evaluation_owed ? json_true() : NULL);
}

static json_t *watch_to_json(const Progress *progress) {
    const StepState *counts = &progress->counts;
    return json_pack("{s:{s:I, s:I, s:f, s:I}, s:o*, s:o*}", "gradient_norms", "spikes",
                     (json_int_t)counts->spikes, "averaged", (json_int_t)counts->averaged,
                     "typical", counts->typical_norm, "skipped_in_a_row",
                     (json_int_t)progress->skipped_in_a_row, "evaluation",
                     record_to_json(&progress->record), "evaluation_owed",
                     progress->evaluation_owed ? json_true() : NULL);
}

Status progress_from_json(const json_t *manifest, Progress *progress) {
    progress_begin(progress, 0, false);
    TRY(json_need_integer(manifest, "step", 0, MAX_COUNT, &progress->step));
    TRY(json_need_integer(manifest, "updates", 0, progress->step, &progress->counts.updates));
    TRY(json_need_integer(manifest, "skipped_steps", 0, progress->step,
                          &progress->counts.skipped_steps));
    TRY(json_need_integer(manifest, "schedule_origin", 0, progress->step,
                          &progress->schedule_origin));
    TRY(json_need_hex(manifest, "run_id", &progress->run_id));
    TRY(json_optional_boolean(manifest, "from_weights", &progress->from_weights));
    TRY(json_optional_integer(manifest, "context", 0, MAX_SIZE, &progress->context));
    TRY(json_optional_integer(manifest, "token_correction", -MAX_COUNT, MAX_COUNT,
                              &progress->token_correction));
    TRY(watch_from_json(manifest, progress));
    TRY(reading_record_from_json(manifest, &progress->reading));
    json_array_extend(progress->branches, json_object_get(manifest, "branches"));
    json_decref(progress->lineage);
    progress->lineage = lineage_of(manifest);

    const json_t *phases = json_object_get(manifest, "phases");
    for (size_t i = 0; i < json_array_size(phases); i++) {
        APPEND(progress->phases, progress->phase_count) = (Phase){0};
        TRY(phase_from_json(json_array_get(phases, i), progress->step, &progress->phases[i]));
    }
    return progress->phase_count ? OK : fail(ERROR_INPUT, "phases is missing");
}

json_t *progress_to_json(const Progress *progress, const ModelConfig *config,
                         const json_t *settings, json_t *layout) {
    json_t *phases = json_array();
    for (int i = 0; i < progress->phase_count; i++)
        json_array_append_new(phases, phase_to_json(&progress->phases[i]));
    json_t *json = json_pack(
        "{s:s, s:o, s:I, s:I, s:I, s:I, s:b, s:o, s:o, s:o, s:o, s:o}", "tessera_version",
        TESSERA_VERSION, "run_id", json_hex(progress->run_id), "step", (json_int_t)progress->step,
        "updates", (json_int_t)progress->counts.updates, "skipped_steps",
        (json_int_t)progress->counts.skipped_steps, "schedule_origin",
        (json_int_t)progress->schedule_origin, "from_weights", progress->from_weights, "model",
        model_config_to_json(config), "layout", layout, "settings", json_deep_copy(settings),
        "phases", phases, "branches", json_deep_copy(progress->branches));
    json_object_update_new(json, watch_to_json(progress));
    json_object_set_new(json, LINEAGE_KEY, json_deep_copy(progress->lineage));
    reading_record_to_json(&progress->reading, json);
    if (progress->counts.loss_scale.value > 0)
        json_object_set_new(json, "loss_scale", loss_scale_to_json(&progress->counts.loss_scale));
    if (progress->origin.fingerprint)
        json_object_set_new(json, "model_fingerprint", json_hex(progress->origin.fingerprint));
    if (progress->origin.run_id)
        json_object_set_new(json, "model_run_id", json_hex(progress->origin.run_id));
    if (progress->context)
        json_object_set_new(json, "context", json_integer(progress->context));
    if (progress->token_correction)
        json_object_set_new(json, "token_correction", json_integer(progress->token_correction));
    return json;
}

bool progress_doubts_weights(const Progress *progress) {
    return progress->skipped_in_a_row > (progress->counts.overflowed ? 1 : 0);
}

const Phase *progress_phase(const Progress *progress) {
    return &progress->phases[progress->phase_count - 1];
}

const Phase *progress_phase_at(const Progress *progress, int64_t step) {
    const Phase *phase = progress_phase(progress);
    while (phase > progress->phases && phase->first_step > step)
        phase--;
    return phase;
}

int64_t progress_taken(const Progress *progress, int64_t step, RunUnit unit) {
    return progress->phase_count
               ? phase_taken(progress_phase_at(progress, step + 1), step + 1, unit)
               : 0;
}

int64_t progress_true_tokens(const Progress *progress, int64_t step) {
    return progress_taken(progress, step, IN_TOKENS) + progress->token_correction;
}

static int next_in_use(const Phase *phase, int source) {
    while (source < phase->source_count && phase->sources[source].weight == 0)
        source++;
    return source;
}

bool phases_share_data(const Phase *a, const Phase *b) {
    int i = next_in_use(a, 0), j = next_in_use(b, 0);
    for (; i < a->source_count && j < b->source_count;
         i = next_in_use(a, i + 1), j = next_in_use(b, j + 1))
        if (a->sources[i].fingerprint != b->sources[j].fingerprint ||
            (a->seq_len == b->seq_len && a->unpacked == b->unpacked &&
             a->sources[i].rows != b->sources[j].rows))
            return false;
    return i == a->source_count && j == b->source_count;
}

static bool ramps_equal(Ramp a, Ramp b) {
    return a.from == b.from && a.length == b.length && a.unit == b.unit;
}

static bool is_continued_by(const Phase *now, const Phase *wanted) {
    if (now->seq_len != wanted->seq_len || now->global_batch != wanted->global_batch ||
        now->seed != wanted->seed || now->shuffle != wanted->shuffle ||
        now->legacy != wanted->legacy || now->unpacked != wanted->unpacked ||
        !ramps_equal(now->batch_ramp, wanted->batch_ramp) ||
        !ramps_equal(now->length_ramp, wanted->length_ramp) ||
        now->source_count < wanted->source_count || !phases_share_data(now, wanted))
        return false;
    bool alone = now->source_count == 1;
    for (int i = 0; i < wanted->source_count; i++)
        if (now->sources[i].fingerprint != wanted->sources[i].fingerprint ||
            (!alone && now->sources[i].weight != wanted->sources[i].weight))
            return false;
    return true;
}

/* The same epoch and the same share of it, where the rows have changed their length. */
static int64_t converted_counter(const Phase *now, int source, int64_t step, const Phase *wanted,
                                 int64_t rows) {
    int64_t counter = phase_counter(now, source, step), before = now->sources[source].rows;
    int64_t within = min64(rows, divide_up(counter % before * now->seq_len, wanted->seq_len));
    if (now->unpacked || wanted->unpacked) /* whose number does not follow from their length */
        within = (int64_t)(((__int128)(counter % before) * rows + before - 1) / before);
    return min64(counter / before, MAX_COUNT / rows) * rows + within;
}

/* A source that is left out is remembered with no weight, in case it comes back. */
static void carry_counters(const Phase *now, Phase *wanted) {
    int given = wanted->source_count;
    bool *matched = NEW(bool, given);
    for (int i = 0; i < now->source_count; i++) {
        const PhaseSource *old = &now->sources[i];
        int place = 0;
        while (place < given &&
               (matched[place] || wanted->sources[place].fingerprint != old->fingerprint))
            place++;
        if (place < given) {
            matched[place] = true;
        } else {
            place = wanted->source_count;
            APPEND(wanted->sources, wanted->source_count) =
                (PhaseSource){.path = memory_format("%s", old->path),
                              .fingerprint = old->fingerprint,
                              .tokens = old->tokens,
                              .rows = max64(1, old->rows * now->seq_len / wanted->seq_len)};
        }
        PhaseSource *source = &wanted->sources[place];
        source->counter = converted_counter(now, i, wanted->first_step, wanted, source->rows);
    }
    free(matched);
}

void progress_enter_phase(Progress *progress, Phase wanted, bool restart) {
    wanted.first_step = progress->step + 1;
    Phase *now = progress->phase_count > 0 ? &progress->phases[progress->phase_count - 1] : NULL;
    if (now && !restart && is_continued_by(now, &wanted)) {
        for (int i = 0; i < wanted.source_count; i++) { /* the data may have moved */
            free(now->sources[i].path);
            now->sources[i].path = memory_format("%s", wanted.sources[i].path);
        }
        phase_free(&wanted);
        return;
    }
    wanted.samples = now ? phase_samples(now, wanted.first_step) : 0;
    wanted.tokens = now ? phase_tokens(now, wanted.first_step) : 0;
    if (now && !restart)
        carry_counters(now, &wanted);
    APPEND(progress->phases, progress->phase_count) = wanted;
}
