/* A data set's counts, the lengths of its documents, and its first samples. */
#include <stdlib.h>

#include "base/log.h"
#include "base/numbers.h"
#include "checkpoint/hf/hub.h"
#include "data/examples/pairs.h"
#include "data/masked_lm/stored/example_files.h"
#include "engine/cli/config/settings.h"
#include "engine/cli/inspect/inspect.h"
#include "engine/cli/inspect/row_report.h"
#include "engine/run/data/scratch_data.h"
#include "models/config/config.h"

/* The lengths are those of up to BLOCKS runs of documents from all along the data. */
enum {
    BLOCKS = 64,
    BLOCK_DOCUMENTS = 1024,
    USUAL_SAMPLES = 3,
    STREAM_SEQ_LEN = 128,
    PACKED_SEQ_LEN = 1024
};
enum { VERIFY_TOKENS = 1 << 13 };

static int shorter_first(const void *left, const void *right) {
    const Span *a = left, *b = right;
    return (a->count > b->count) - (a->count < b->count);
}

static Status add_lengths(Dataset *dataset, json_t *report) {
    int64_t count = min64(dataset->documents, BLOCKS * BLOCK_DOCUMENTS),
            left_out = dataset->documents - count;
    Span *spans = NEW(Span, count);
    Status status = OK;
    for (int64_t first = 0; first < count; first += BLOCK_DOCUMENTS)
        TRY_OR_DONE(dataset_read_documents(dataset,
                                           first + left_out / BLOCKS * (first / BLOCK_DOCUMENTS),
                                           min64(BLOCK_DOCUMENTS, count - first), spans + first));
    qsort(spans, (size_t)count, sizeof *spans, shorter_first);
    json_object_set_new(report, "lengths",
                        json_pack("{s:I, s:I, s:I, s:I, s:I}", "measured", (json_int_t)count,
                                  "shortest", (json_int_t)spans[0].count, "median",
                                  (json_int_t)spans[count / 2].count, "percentile_99",
                                  (json_int_t)spans[count * 99 / 100].count, "longest",
                                  (json_int_t)spans[count - 1].count));
done:
    free(spans);
    return status;
}

static Status add_samples(const Options *options, const char *tokenizer_name, Dataset *dataset,
                          json_t *report) {
    int64_t usual = dataset->masked ? PACKED_SEQ_LEN : min64(STREAM_SEQ_LEN, dataset->tokens - 1);
    RowSettings settings = {options->seq_len == AUTO ? usual : options->seq_len, 0, 1,
                            dataset->apart, !options->packing};
    TRY(rows_check_packing(dataset, 1, settings.unpacked));
    json_t *samples = json_array();
    json_object_set_new(report, "samples", samples);
    if (settings.seq_len < 1)
        return OK;
    Status status;
    Rows rows;
    Tokenizer *tokenizer = NULL;
    TRY_OR_DONE(rows_open(dataset, &settings, &rows));
    json_object_update_new(
        report, json_pack("{s:I, s:I, s:I, s:I}", "seq_len", (json_int_t)settings.seq_len, "rows",
                          (json_int_t)rows.count, "cut", (json_int_t)rows.packing.cut, "left_out",
                          (json_int_t)rows.packing.emptied_count));
    TRY_OR_DONE(row_report_tokenizer(tokenizer_name, dataset, &tokenizer));
    for (int64_t i = 0;
         i < min64(rows.count, options->samples == AUTO ? USUAL_SAMPLES : options->samples); i++)
        TRY_OR_DONE(row_report_add(&rows, i, settings.seq_len, tokenizer, samples));
done:
    tokenizer_close(tokenizer);
    rows_close(&rows);
    return status;
}

static Status add_pairs(const Options *options, const char *tokenizer_name, Dataset *dataset,
                        json_t *report) {
    RowSettings settings = {.seq_len = options->seq_len == AUTO ? PACKED_SEQ_LEN : options->seq_len,
                            .to = 1};
    json_t *samples = json_array();
    json_object_set_new(report, "samples", samples);
    Status status;
    Rows rows;
    Tokenizer *tokenizer = NULL;
    ExampleSource pairs = pairs_open(dataset);
    TRY_OR_DONE(rows_open_examples(dataset, pairs, &settings, &rows));
    blend_log_cuts(&rows, "data");
    json_object_update_new(
        report, json_pack("{s:I, s:I, s:I}", "pairs", (json_int_t)dataset->documents / 2, "seq_len",
                          (json_int_t)settings.seq_len, "rows", (json_int_t)rows.count));
    TRY_OR_DONE(row_report_tokenizer(tokenizer_name, dataset, &tokenizer));
    for (int64_t i = 0;
         i < min64(rows.count, options->samples == AUTO ? USUAL_SAMPLES : options->samples); i++)
        TRY_OR_DONE(row_report_add_example(&rows, (ExampleDraw){.index = i}, tokenizer, samples));
done:
    tokenizer_close(tokenizer);
    rows_close(&rows);
    pairs.reader->close(pairs.state);
    return status;
}

static Status read_span(Dataset *dataset, bool example, Span span) {
    int32_t ids[VERIFY_TOKENS], targets[VERIFY_TOKENS];
    for (int64_t first = span.first, end = first + span.count; first < end;
         first += VERIFY_TOKENS) {
        int64_t count = min64(VERIFY_TOKENS, end - first);
        TRY(example ? dataset_read_example(dataset, first, count, ids, targets)
                    : dataset_read(dataset, first, count, ids));
    }
    return OK;
}

static Status read_everything(Dataset *dataset) {
    Span spans[BLOCK_DOCUMENTS] = {0};
    if (!dataset->masked)
        TRY(read_span(dataset, false, (Span){0, dataset->tokens}));
    for (int64_t first = 0; first < dataset->documents; first += BLOCK_DOCUMENTS) {
        int64_t count = min64(BLOCK_DOCUMENTS, dataset->documents - first);
        TRY(dataset_read_documents(dataset, first, count, spans));
        for (int64_t i = 0; i < count && dataset->masked; i++) {
            Span span = spans[i];
            int64_t positions = dataset_positions(dataset, span);
            TRY(read_span(dataset, true, (Span){span.first, positions}));
            TRY(read_span(dataset, false, (Span){span.first + positions, span.count - positions}));
        }
    }
    return OK;
}

static void print_text(const json_t *report) {
    const json_t *lengths = json_object_get(report, "lengths");
    long long files = report_number(report, "files");
    printf("%s, in %lld file%s: %lld tokens\n", report_text(report, "format"), files,
           files == 1 ? "" : "s", report_number(report, "tokens"));
    if (lengths)
        printf("%lld %s; of %lld measured, the shortest has %lld tokens, the median %lld, the 99th "
               "percentile %lld and the longest %lld\n",
               report_number(report, "documents"),
               json_is_true(json_object_get(report, "masked")) ? "masked examples" : "documents",
               report_number(lengths, "measured"), report_number(lengths, "shortest"),
               report_number(lengths, "median"), report_number(lengths, "percentile_99"),
               report_number(lengths, "longest"));
    else
        printf("the boundaries of its documents are not stored\n");
    if (json_object_get(report, "pairs"))
        printf("they are %lld pairs of a chosen and a rejected answer; at --seq-len %lld, %lld "
               "samples\n",
               report_number(report, "pairs"), report_number(report, "seq_len"),
               report_number(report, "rows"));
    else
        printf("at --seq-len %lld: %lld samples, and %lld examples that are cut\n",
               report_number(report, "seq_len"), report_number(report, "rows"),
               report_number(report, "cut"));
    if (report_number(report, "left_out") > 0)
        printf("of those, %lld have no target left, and are left out\n",
               report_number(report, "left_out"));
    row_report_print(json_object_get(report, "samples"));
}

/* Bare tokens are as wide as the tokenizer needs, and 16 bits if there is none. */
static Status find_hints(const Options *options, TokenHints *hints) {
    BlendSettings settings = blend_settings(options);
    *hints = blend_hints(&settings, MODEL_MAX_VOCABULARY);
    Tokenizer *tokenizer = NULL;
    TokenizerFiles files = {0};
    Status status =
        options->tokenizer ? tokenizer_find(options->tokenizer, &files, &tokenizer) : OK;
    hints->narrow = !tokenizer || tokenizer_size(tokenizer) <= 1 << 16;
    tokenizer_close(tokenizer);
    tokenizer_files_free(&files);
    return status;
}

/* A corpus has been prepared with its own copy of the tokenizer, which has any added tokens. */
static Status describe(const Options *options, const Names *names, const ScratchData *data,
                       TokenHints hints) {
    Dataset dataset;
    bool is_corpus = data->folder.text[0];
    TRY(dataset_open(data->paths.items[0], hints, (Reading){0}, &dataset));
    Status status = scratch_data_finish(data, names, &dataset);
    blend_log_files(&dataset, "data");
    json_t *report = json_pack(
        "{s:s, s:i, s:I, s:I, s:b, s:o}", "format", is_corpus ? "prepared shards" : dataset.format,
        "files", dataset.selection.files.count, "tokens", (json_int_t)dataset.tokens, "documents",
        (json_int_t)dataset.documents, "masked", dataset.masked, "tokenizer",
        dataset.tokenizer[0] ? json_text(dataset.tokenizer) : json_null());
    if (status == OK && options->verify)
        status = read_everything(&dataset);
    if (status == OK && dataset.documents > 0)
        status = add_lengths(&dataset, report);
    if (status == OK)
        status = (dataset.paired ? add_pairs : add_samples)(
            options, is_corpus ? NULL : options->tokenizer, &dataset, report);
    if (status == OK)
        report_print(options, json_incref(report), print_text);
    json_decref(report);
    dataset_close(&dataset);
    return status;
}

Status inspect_data(const Options *options, const char *path) {
    Status status;
    PreparingSettings preparing = preparing_settings(options);
    ModelSource model = {0};
    ScratchRequest request = {.preparing = &preparing, .model = options->model ? &model : NULL};
    Names names = {(char **)&path, 1};
    ScratchData data = {0};
    TRY(find_hints(options, &request.hints));
    if (options->model)
        TRY_OR_DONE(source_open(options->model, NULL, &model));
    if (options->model ? model_is_encoder(&model.config) : example_files_format(path) != NULL) {
        status = inspect_masked_lm(options, path, request.model);
        goto done;
    }
    if (options->mask_rate != AUTO)
        TRY_OR_DONE(fail(ERROR_INPUT, "--mask-rate needs an encoder as --model"));
    TRY_OR_DONE(scratch_data_open(&request, &names, &data));
    if (options->model && !data.folder.text[0])
        TRY_OR_DONE(fail(ERROR_INPUT,
                         "--model has no effect: %s is already tokens; --tokenizer decodes them",
                         path));
    status = describe(options, &names, &data, request.hints);
done:
    scratch_data_close(&data);
    if (options->model)
        source_close(&model);
    return status;
}
