#include "data/sampling/blend.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/random.h"
#include "data/formats/shard_writer.h"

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

const char *part_name(Part part) {
    static const char *const names[PART_COUNT] = {"train", "validation", "test"};
    return names[part];
}

static Status read_weights(const char *text, int sources, double weights[MAX_SOURCES]) {
    int count = parse_shares(text, weights, MAX_SOURCES);
    if (count < 0 || (sources > 0 && count != sources))
        return fail(ERROR_INPUT,
                    "--data-weights is '%s'; it takes a number for each of the %d --data, with "
                    "commas between, none negative and not all 0",
                    text, sources);
    return OK;
}

static Status read_split(const char *split, Part part, RowSettings *settings) {
    double shares[PART_COUNT] = {1}, ends[PART_COUNT + 1] = {0};
    if (split && parse_shares(split, shares, PART_COUNT) < 0)
        return fail(ERROR_INPUT,
                    "--split is '%s'; it takes the shares for training, validation and test, "
                    "such as 98,1,1",
                    split);
    for (int i = 0; i < PART_COUNT; i++)
        ends[i + 1] = ends[i] + shares[i];
    if (shares[part] == 0)
        return fail(ERROR_INPUT,
                    "there is no %s part; give it a share with --split, such as 98,1,1",
                    part_name(part));
    settings->from = ends[part] / ends[PART_COUNT];
    settings->to = ends[part + 1] / ends[PART_COUNT];
    return OK;
}

TokenHints blend_hints(const BlendSettings *settings, int64_t vocabulary) {
    return (TokenHints){vocabulary, settings->token_bytes, vocabulary <= 1 << 16};
}

Status blend_check(const BlendSettings *settings, int sources) {
    double weights[MAX_SOURCES];
    if (sources > MAX_SOURCES)
        return fail(ERROR_INPUT,
                    "--data is given over %d times; a folder or a pattern is one source",
                    MAX_SOURCES);
    if (settings->weights)
        TRY(read_weights(settings->weights, sources, weights));
    return read_split(settings->split, PART_TRAIN, &(RowSettings){0});
}

bool blend_has_part(const BlendSettings *settings, Part part) {
    return read_split(settings->split, part, &(RowSettings){0}) == OK;
}

Status blend_open_with(const BlendSettings *settings, const Names *paths, BlendOpener *open,
                       void *context, Blend *blend) {
    *blend = (Blend){.split = settings->split,
                     .count = paths->count,
                     .datasets = NEW(Dataset, paths->count),
                     .examples = NEW(ExampleSource, paths->count),
                     .rows = NEW(Rows, paths->count)};
    if (settings->weights)
        TRY(read_weights(settings->weights, paths->count,
                         blend->weights = NEW(double, MAX_SOURCES)));
    for (int i = 0; i < blend->count; i++)
        TRY(open(context, paths->items[i], &blend->datasets[i], &blend->examples[i]));
    return OK;
}

typedef struct {
    TokenHints hints;
    Reading reading;
} TokenOpening;

static Status open_tokens(void *context, const char *path, Dataset *dataset,
                          ExampleSource *examples) {
    const TokenOpening *opening = context;
    (void)examples;
    return dataset_open(path, opening->hints, opening->reading, dataset);
}

Status blend_open(const BlendSettings *settings, const Names *paths, int64_t vocabulary,
                  Reading reading, Blend *blend) {
    TokenOpening opening = {blend_hints(settings, vocabulary), reading};
    return blend_open_with(settings, paths, open_tokens, &opening, blend);
}

int64_t blend_open_bytes(const Blend *blend) {
    int64_t bytes = 0;
    for (int i = 0; i < blend->count; i++) {
        const ExampleSource *examples = &blend->examples[i];
        bytes += dataset_open_bytes(&blend->datasets[i]);
        if (examples->reader && examples->reader->open_bytes)
            bytes += examples->reader->open_bytes(examples->state);
    }
    return bytes;
}

Status blend_cut(Blend *blend, RowShape shape, Part part) {
    RowSettings settings = {.seq_len = shape.seq_len, .unpacked = shape.unpacked};
    bool of_examples = blend_documents(blend) > 0;
    if (!of_examples)
        TRY(rows_check_packing(blend->datasets, blend->count, shape.unpacked));
    TRY(read_split(blend->split, part, &settings));
    blend->document_mask = false;
    for (int i = 0; i < blend->count; i++) {
        Dataset *dataset = &blend->datasets[i];
        Rows *rows = &blend->rows[i];
        settings.separate =
            of_examples || (shape.document_mask == AUTO ? dataset->apart : shape.document_mask);
        blend->document_mask |= settings.separate;
        rows_close(rows);
        TRY(of_examples ? rows_open_examples(dataset, blend->examples[i], &settings, rows)
                        : rows_open(dataset, &settings, rows));
        dataset_rest(dataset);
    }
    return OK;
}

void blend_close(Blend *blend) {
    for (int i = 0; i < blend->count; i++) {
        rows_close(&blend->rows[i]);
        if (blend->examples[i].reader)
            blend->examples[i].reader->close(blend->examples[i].state);
        dataset_close(&blend->datasets[i]);
    }
    free(blend->datasets);
    free(blend->examples);
    free(blend->rows);
    free(blend->weights);
    *blend = (Blend){0};
}

static double weight_of(const Blend *blend, int source) {
    return blend->weights ? blend->weights[source] : (double)blend->rows[source].count;
}

int blend_documents(const Blend *blend) {
    return blend->count > 0 && blend->examples->reader ? blend->examples->reader->documents : 0;
}

double blend_mean_length(const Blend *blend) {
    double sum = 0, total = 0;
    for (int i = 0; i < blend->count; i++) {
        const Rows *rows = &blend->rows[i];
        double mean = rows->census.mean_length;
        sum += weight_of(blend, i) * (mean > 0 ? mean : (double)rows->settings.seq_len);
        total += weight_of(blend, i);
    }
    return blend_documents(blend) ? sum / total : 0;
}

bool blend_has_examples(const Blend *blend) {
    bool any = false;
    for (int i = 0; i < blend->count; i++)
        any |= blend->datasets[i].masked;
    return any;
}

int64_t blend_rows(const Blend *blend) {
    int64_t rows = 0;
    for (int i = 0; i < blend->count; i++)
        rows += weight_of(blend, i) > 0 ? blend->rows[i].count : 0;
    return rows;
}

uint64_t blend_fingerprint(const Blend *blend) {
    uint64_t all = 0;
    for (int i = 0; i < blend->count; i++)
        all = random_bits(all ^ blend->rows[i].fingerprint, (uint64_t)blend->rows[i].count);
    return all;
}

Phase blend_phase(const Blend *blend, Phase phase) {
    phase.first_step = 1;
    phase.unpacked |= blend_documents(blend) > 0;
    phase.legacy = blend->datasets[0].selection.reading.legacy;
    for (int i = 0; i < blend->count; i++) {
        const Dataset *dataset = &blend->datasets[i];
        APPEND(phase.sources, phase.source_count) = (PhaseSource){
            .path = memory_format("%s", dataset->name),
            .fingerprint = blend->rows[i].fingerprint,
            .tokens = blend_documents(blend) ? blend->rows[i].part.count : dataset->tokens,
            .rows = blend->rows[i].count,
            .block = blend->rows[i].census.block,
            .weight = weight_of(blend, i)};
    }
    phase_weigh(&phase);
    return phase;
}

static Path describe_examples(const Rows *rows) {
    bool pairs = rows->examples.reader->documents > 1;
    Path mean = path_format(", about %.0f on average", rows->census.mean_length);
    return path_format("%lld %s of up to %lld tokens%s%s", (long long)rows->count,
                       pairs ? "pairs" : "examples", (long long)rows->settings.seq_len,
                       pairs ? " a side" : "", rows->census.mean_length > 0 ? mean.text : "");
}

static Path describe_rows(const Rows *rows) {
    const Packing *packing = &rows->packing;
    long long count = rows->count, length = rows->settings.seq_len;
    if (rows->examples.reader)
        return describe_examples(rows);
    if (!rows->dataset->masked)
        return path_format("%s tokens in %lld samples of %lld",
                           figure_count((double)rows->part.count).text, count, length);
    return path_format("%lld examples %s in %lld samples of %lld, %.1f%% full",
                       (long long)packing->examples, packing->unpacked ? "unpacked" : "packed",
                       count, length,
                       100 * (double)packing->positions / (double)count / (double)length);
}

void blend_log_files(const Dataset *dataset, const char *label) {
    Selection selection = dataset->selection;
    /* The shards that prepare wrote need no listing. */
    selection.expanded &= shard_number(path_name(selection.files.items[0]).text) < 0;
    selection_log(&selection, label);
    if (dataset->zeros_at >= 0)
        log_warning("%s: %s has only zeros around token %lld, as a failed copy leaves a file",
                    label, dataset->name, (long long)dataset->zeros_at);
}

void blend_log_cuts(const Rows *rows, const char *label) {
    const ExampleReader *reader = rows->examples.reader;
    if (reader && reader->log)
        reader->log(rows->examples.state, label);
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

void blend_log(const Blend *blend) {
    double total = 0;
    for (int i = 0; i < blend->count; i++)
        total += weight_of(blend, i);
    for (int i = 0; i < blend->count; i++) {
        const Rows *rows = &blend->rows[i];
        const Dataset *dataset = rows->dataset;
        Path share = path_format("; %.3g%% of the blend", 100 * weight_of(blend, i) / total);
        log_info("data: %s (%s): %s%s%s", dataset->name, dataset->format, describe_rows(rows).text,
                 rows->settings.separate && !rows->examples.reader ? "; documents are kept apart"
                                                                   : "",
                 blend->count > 1 ? share.text : "");
        blend_log_files(dataset, "data");
        blend_log_cuts(rows, "data");
    }
}
