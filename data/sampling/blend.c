#include "data/sampling/blend.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/random.h"
#include "data/formats/listing.h"
#include "data/formats/shard_writer.h"
#include "data/selection/corpus_files.h"

/* Reads up to `most` numbers with commas between; -1 unless they are that and their sum is
 * positive. */
static int parse_shares(const char *text, double *values, int most) {
    double total = 0;
    int count = 0;
    for (char *end; count < most; text = end + 1) {
        double value = values[count++] = strtod(text, &end);
        if (end == text || !(value >= 0 && value <= 1e18))
            return -1;
        total += value;
        end += strspn(end, " ");
        if (*end != ',')
            return *end == '\0' && total > 1e-18 ? count : -1;
    }
    return -1;
}

static Status read_weights(const Options *options, double weights[MAX_SOURCES]) {
    int count = parse_shares(options->data_weights, weights, MAX_SOURCES);
    if (count < 0 ||
        (options->data.count > 0 && count != options->data.count)) /* plan needs none */
        return fail(ERROR_INPUT,
                    "--data-weights is '%s'; it takes a number for each of the %d --data, with "
                    "commas between, none negative and not all 0",
                    options->data_weights, options->data.count);
    return OK;
}

static Status read_split(const Options *options, Part part, RowSettings *settings) {
    double shares[PART_COUNT] = {1}, ends[PART_COUNT + 1] = {0};
    if (options->split && parse_shares(options->split, shares, PART_COUNT) < 0)
        return fail(ERROR_INPUT,
                    "--split is '%s'; it takes the shares for training, validation and test, "
                    "such as 98,1,1",
                    options->split);
    for (int i = 0; i < PART_COUNT; i++)
        ends[i + 1] = ends[i] + shares[i];
    if (shares[part] == 0)
        return fail(ERROR_INPUT,
                    "there is no %s part; give it a share with --split, such as 98,1,1",
                    option_choice("part", part).text);
    settings->from = ends[part] / ends[PART_COUNT];
    settings->to = ends[part + 1] / ends[PART_COUNT];
    return OK;
}

TokenHints inputs_hints(const Options *options, int64_t vocabulary) {
    return (TokenHints){vocabulary, options->token_type == AUTO ? 0 : 2 << options->token_type,
                        vocabulary <= 1 << 16};
}

Status inputs_check(const Options *options) {
    double weights[MAX_SOURCES];
    if (options->data.count > MAX_SOURCES)
        return fail(ERROR_INPUT,
                    "--data is given over %d times; a folder or a pattern is one source",
                    MAX_SOURCES);
    if (options->data_weights)
        TRY(read_weights(options, weights));
    return read_split(options, PART_TRAIN, &(RowSettings){0});
}

bool inputs_has_part(const Options *options, Part part) {
    return read_split(options, part, &(RowSettings){0}) == OK;
}

static void list_set(const char *name, TokenHints hints, Reading reading, Names *files) {
    Selection selection = {.reading = reading};
    if (listing_is_raw(name, hints))
        (void)corpus_files_list(&(Names){(char **)&name, 1}, NULL, &selection);
    else
        (void)listing_find(name, &selection);
    for (int i = 0; i < selection.files.count; i++)
        names_add(files, selection.files.items[i]);
    selection_free(&selection);
}

void inputs_list_evaluated(const Options *options, int64_t vocabulary, bool legacy, Names *files) {
    TokenHints hints = inputs_hints(options, vocabulary);
    for (int i = 0; i < options->eval_data.count; i++)
        list_set(option_named_path(options->eval_data.items[i]), hints,
                 (Reading){SPLIT_VALIDATION, .legacy = legacy}, files);
    if (options->test_data)
        list_set(options->test_data, hints, (Reading){SPLIT_TEST, .legacy = legacy}, files);
}

Status inputs_open(const Options *options, const Names *paths, int64_t vocabulary, Reading reading,
                   Inputs *inputs) {
    *inputs = (Inputs){.count = paths->count,
                       .datasets = NEW(Dataset, paths->count),
                       .rows = NEW(Rows, paths->count)};
    if (options->data_weights)
        TRY(read_weights(options, inputs->weights = NEW(double, MAX_SOURCES)));
    for (int i = 0; i < inputs->count; i++)
        TRY(dataset_open(paths->items[i], inputs_hints(options, vocabulary), reading,
                         &inputs->datasets[i]));
    return OK;
}

Status inputs_cut(Inputs *inputs, const Options *options, Part part) {
    RowSettings settings = {.seq_len = options->seq_len};
    TRY(read_split(options, part, &settings));
    inputs->document_mask = false;
    for (int i = 0; i < inputs->count; i++) {
        Dataset *dataset = &inputs->datasets[i];
        settings.separate =
            options->document_mask == AUTO ? dataset->apart : options->document_mask;
        inputs->document_mask |= settings.separate;
        rows_close(&inputs->rows[i]);
        TRY(rows_open(dataset, &settings, &inputs->rows[i]));
        dataset_rest(dataset);
    }
    return OK;
}

void inputs_close(Inputs *inputs) {
    for (int i = 0; i < inputs->count; i++) {
        rows_close(&inputs->rows[i]);
        dataset_close(&inputs->datasets[i]);
    }
    free(inputs->datasets);
    free(inputs->rows);
    free(inputs->weights);
    *inputs = (Inputs){0};
}

static double weight_of(const Inputs *inputs, int source) {
    return inputs->weights ? inputs->weights[source] : (double)inputs->rows[source].count;
}

int64_t inputs_rows(const Inputs *inputs) {
    int64_t rows = 0;
    for (int i = 0; i < inputs->count; i++)
        rows += weight_of(inputs, i) > 0 ? inputs->rows[i].count : 0;
    return rows;
}

uint64_t inputs_fingerprint(const Inputs *inputs) {
    uint64_t all = 0;
    for (int i = 0; i < inputs->count; i++)
        all = random_bits(all ^ inputs->rows[i].fingerprint, (uint64_t)inputs->rows[i].count);
    return all;
}

static Ramp ramp_of(int64_t from, int64_t steps, int64_t full) {
    return steps == 0 ? (Ramp){0, 0}
                      : (Ramp){from == AUTO ? divide_up(full, RAMP_STAGES) : from, steps};
}

Ramp options_batch_ramp(const Options *options) {
    return ramp_of(options->batch_ramp_from, options->batch_ramp_steps, options->global_batch);
}

Ramp options_length_ramp(const Options *options) {
    return ramp_of(options->seq_len_ramp_from, options->seq_len_ramp_steps, options->seq_len);
}

Phase inputs_phase(const Inputs *inputs, const Options *options) {
    Phase phase = {.first_step = 1,
                   .seq_len = options->seq_len,
                   .global_batch = options->global_batch,
                   .batch_ramp = options_batch_ramp(options),
                   .length_ramp = options_length_ramp(options),
                   .seed = options->seed,
                   .shuffle = options->shuffle,
                   .legacy = inputs->datasets[0].selection.reading.legacy};
    for (int i = 0; i < inputs->count; i++) {
        const Dataset *dataset = &inputs->datasets[i];
        APPEND(phase.sources, phase.source_count) =
            (PhaseSource){.path = memory_format("%s", dataset->name),
                          .fingerprint = inputs->rows[i].fingerprint,
                          .tokens = dataset->tokens,
                          .rows = inputs->rows[i].count,
                          .weight = weight_of(inputs, i)};
    }
    phase_weigh(&phase);
    return phase;
}

static Path describe_rows(const Rows *rows) {
    const Packing *packing = &rows->packing;
    long long count = rows->count, length = rows->settings.seq_len;
    if (!rows->dataset->masked)
        return path_format("%s tokens in %lld samples of %lld",
                           figure_count((double)rows->part.count).text, count, length);
    return path_format("%lld examples packed in %lld samples of %lld, %.1f%% full",
                       (long long)packing->examples, count, length,
                       100 * (double)packing->positions / (double)count / (double)length);
}

void inputs_log_files(const Dataset *dataset, const char *label) {
    Selection selection = dataset->selection;
    /* The shards that prepare wrote need no listing. */
    selection.expanded &= shard_number(path_name(selection.files.items[0]).text) < 0;
    selection_log(&selection, label);
    if (dataset->zeros_at >= 0)
        log_warning("%s: %s has only zeros around token %lld, as a failed copy leaves a file",
                    label, dataset->name, (long long)dataset->zeros_at);
}

void inputs_log_cuts(const Rows *rows, const char *label) {
    long long emptied = rows->packing.emptied_count, cut = rows->packing.cut - emptied;
    if (cut > 0)
        log_warning("%s: %lld of those examples are longer than --seq-len, and lose their ends",
                    label, cut);
    if (emptied > 0)
        log_warning("%s: left out %lld example%s with no target within --seq-len %lld; the longest "
                    "needs %lld",
                    label, emptied, emptied == 1 ? "" : "s", (long long)rows->settings.seq_len,
                    (long long)rows->packing.longest);
}

void inputs_log(const Inputs *inputs) {
    double total = 0;
    for (int i = 0; i < inputs->count; i++)
        total += weight_of(inputs, i);
    for (int i = 0; i < inputs->count; i++) {
        const Rows *rows = &inputs->rows[i];
        const Dataset *dataset = rows->dataset;
        Path share = path_format("; %.3g%% of the blend", 100 * weight_of(inputs, i) / total);
        log_info("data: %s (%s): %s%s%s", dataset->name, dataset->format, describe_rows(rows).text,
                 rows->settings.separate ? "; documents are kept apart" : "",
                 inputs->count > 1 ? share.text : "");
        inputs_log_files(dataset, "data");
        inputs_log_cuts(rows, "data");
    }
}
