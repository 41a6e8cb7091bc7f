/* Data as an encoder reads it: its examples' lengths, masks and labels, and the first few. */
#include <stdlib.h>

#include "base/numbers.h"
#include "data/masked_lm/stored/example_block.h"
#include "engine/cli/config/auto_values.h"
#include "engine/cli/config/settings.h"
#include "engine/cli/inspect/inspect.h"
#include "engine/cli/inspect/row_report.h"
#include "engine/run/data/masked_lm_data.h"
#include "engine/run/data/scratch_data.h"

/* Without --verify, the figures are those of so many blocks from all along the data. */
enum { MEASURED_BLOCKS = 16, USUAL_SAMPLES = 3, SEQ_LEN_WITHOUT_MODEL = 8192 };

typedef struct {
    json_int_t examples, tokens, shortest, longest, masked, labelled, random_next;
} ExampleCounts;

static void count_example(const Example *example, ExampleCounts *counts) {
    int64_t length = example->lengths[0];
    counts->shortest = counts->examples++ ? min64(counts->shortest, length) : length;
    counts->longest = max64(counts->longest, length);
    counts->tokens += length;
    for (int64_t i = 0; i < length; i++)
        counts->masked += example->targets[i] != NO_TARGET;
    counts->labelled += example->label != NO_TARGET;
    counts->random_next += example->label == NEXT_IS_RANDOM;
}

static Status measure(Rows *rows, bool everything, json_t *report) {
    int64_t length = rows->settings.seq_len, blocks = divide_up(rows->count, BLOCK_EXAMPLES);
    int64_t measured = everything ? blocks : min64(blocks, MEASURED_BLOCKS);
    int32_t *arrays = NEW(int32_t, 3 * length);
    Example example = {.ids = arrays, .targets = arrays + length, .types = arrays + 2 * length};
    ExampleCounts counts = {0};
    Status status = OK;
    for (int64_t i = 0; i < measured; i++) {
        int64_t block = measured == blocks ? i : i * (blocks - 1) / (measured - 1);
        int64_t first = block * BLOCK_EXAMPLES, end = min64(first + BLOCK_EXAMPLES, rows->count);
        for (int64_t index = first; index < end; index++) {
            TRY_OR_DONE(rows_read_example(rows, (ExampleDraw){.index = index}, &example));
            count_example(&example, &counts);
        }
    }
    json_object_set_new(
        report, "measured",
        json_pack("{s:I, s:I, s:I, s:I, s:I, s:I, s:I}", "examples", counts.examples, "tokens",
                  counts.tokens, "shortest", counts.shortest, "longest", counts.longest, "masked",
                  counts.masked, "labelled", counts.labelled, "random_next", counts.random_next));
done:
    free(arrays);
    return status;
}

static Status add_samples(const Options *options, const ModelSource *model, Rows *rows,
                          json_t *report) {
    json_t *samples = json_array();
    json_object_set_new(report, "samples", samples);
    Tokenizer *tokenizer = NULL;
    Status status = row_report_tokenizer(rows->dataset->given_tokenizer, rows->dataset, &tokenizer);
    if (status == OK && !tokenizer && model)
        status = row_report_models_tokenizer(model, &tokenizer);
    int64_t count = min64(rows->count, options->samples == AUTO ? USUAL_SAMPLES : options->samples);
    for (int64_t i = 0; i < count && status == OK; i++)
        status = row_report_add_example(rows, (ExampleDraw){.index = i}, tokenizer, samples);
    tokenizer_close(tokenizer);
    return status;
}

static void print_text(const json_t *report) {
    const json_t *measured = json_object_get(report, "measured");
    long long files = report_number(report, "files"), count = report_number(measured, "examples");
    double tokens = (double)report_number(measured, "tokens");
    printf("%s, in %lld file%s: %lld examples for masked-lm\n", report_text(report, "format"),
           files, files == 1 ? "" : "s", report_number(report, "examples"));
    printf("of %lld measured, the shortest has %lld tokens, the mean is %.1f and the longest has "
           "%lld\n",
           count, report_number(measured, "shortest"), tokens / (double)count,
           report_number(measured, "longest"));
    printf("%.1f%% of their tokens are masked, %s\n",
           100 * (double)report_number(measured, "masked") / tokens,
           json_is_true(json_object_get(report, "draws_masks")) ? "afresh in each epoch"
                                                                : "as the files say");
    if (report_number(measured, "labelled") > 0)
        printf("%lld have a next-sentence label, and in %lld the second segment is random\n",
               report_number(measured, "labelled"), report_number(measured, "random_next"));
    row_report_print(json_object_get(report, "samples"));
}

static Status describe(const Options *options, const ModelSource *model, bool draws_masks,
                       Rows *rows) {
    const Dataset *dataset = rows->dataset;
    blend_log_files(dataset, "data");
    blend_log_cuts(rows, "data");
    json_t *report = json_pack("{s:s, s:i, s:I, s:b}", "format", dataset->format, "files",
                               dataset->selection.files.count, "examples", (json_int_t)rows->count,
                               "draws_masks", draws_masks);
    Status status = measure(rows, options->verify, report);
    if (status == OK)
        status = add_samples(options, model, rows, report);
    if (status == OK)
        report_print(options, json_incref(report), print_text);
    json_decref(report);
    return status;
}

Status inspect_masked_lm(const Options *options, const char *path, const ModelSource *model) {
    if (!options->packing)
        return fail(ERROR_INPUT, "--packing off has no effect on examples for masked-lm");
    BlendSettings blend = blend_settings(options);
    TokenHints hints = blend_hints(&blend, model ? model->config.vocabulary : MODEL_MAX_VOCABULARY);
    PreparingSettings preparing = preparing_settings(options);
    ScratchRequest scratch = {.preparing = &preparing, .hints = hints, .model = model};
    MaskedLmRequest request = {model, options->tokenizer, options->mask_rate, .hints = hints};
    int64_t usual = model ? default_seq_len(&model->config) : SEQ_LEN_WITHOUT_MODEL;
    RowSettings settings = {options->seq_len == AUTO ? usual : options->seq_len, .to = 1};
    Names names = {(char **)&path, 1};
    Status status;
    ScratchData data = {0};
    Dataset dataset = {0};
    ExampleSource examples = {0};
    Rows rows = {0};
    bool draws_masks = false;
    TRY_OR_DONE(model ? scratch_data_open(&scratch, &names, &data)
                      : scratch_data_refuse_flags(&preparing));
    TRY_OR_DONE(masked_lm_data_open(&request, model ? data.paths.items[0] : path, &dataset,
                                    &examples, &draws_masks));
    TRY_OR_DONE(scratch_data_finish(&data, &names, &dataset));
    dataset.format = data.folder.text[0] ? "prepared shards" : dataset.format;
    TRY_OR_DONE(masked_lm_data_check_rate(options->mask_rate, draws_masks, path));
    if (model)
        TRY_OR_DONE(model_check_length(&model->config, settings.seq_len));
    TRY_OR_DONE(rows_open_examples(&dataset, examples, &settings, &rows));
    status = describe(options, model, draws_masks, &rows);
done:
    rows_close(&rows);
    if (examples.reader)
        examples.reader->close(examples.state);
    dataset_close(&dataset);
    scratch_data_close(&data);
    return status;
}
