#include "engine/run/data/masked_lm_data.h"

#include <malloc.h>
#include <stdio.h>

#include "base/auto.h"
#include "checkpoint/hf/hub.h"
#include "data/masked_lm/stored/stored_source.h"
#include "data/masked_lm/text_source.h"

static EncoderLimits limits_of(const MaskedLmRequest *request) {
    if (!request->model)
        return (EncoderLimits){request->hints.vocabulary, INT64_MAX, INT64_MAX, true};
    const ModelConfig *config = &request->model->config;
    return (EncoderLimits){request->hints.vocabulary, config->encoder.token_types,
                           model_max_length(config), config->encoder.next_sentence};
}

static Status open_models_tokenizer(const ModelSource *model, EncoderInput *input) {
    SavedTokenizer saved = {0};
    Status status = model ? source_tokenizer(model, &saved) : OK;
    input->files = saved.files;
    saved.files = (TokenizerFiles){0};
    saved_tokenizer_free(&saved);
    TRY(status);
    return tokenizer_files_have_vocabulary(&input->files)
               ? tokenizer_open(&input->files, &input->tokenizer)
               : OK;
}

/* Files that do not say which tokenizer they were made with are taken to be of the flag's, which
 * is then compared with the model's and goes with the weights, as that of prepared shards does. */
static void attribute(const char *name, const char *fingerprint, Dataset *dataset) {
    snprintf(dataset->tokenizer, sizeof dataset->tokenizer, "%s", fingerprint);
    dataset->given_tokenizer = name;
}

static Status open_stored(const MaskedLmRequest *request, const char *path,
                          const ExampleFormat *format, EncoderInput *input, Dataset *dataset,
                          ExampleSource *examples) {
    if (request->tokenizer)
        TRY(tokenizer_find(request->tokenizer, &input->files, &input->tokenizer));
    else if (format->needs_tokenizer)
        TRY(open_models_tokenizer(request->model, input));
    const Tokenizer *tokenizer = input->tokenizer;
    TRY(stored_source_open(path, format, request->reading, input, dataset, examples));
    if (request->tokenizer)
        attribute(request->tokenizer, tokenizer_fingerprint(tokenizer), dataset);
    return OK;
}

static Status open_text(const MaskedLmRequest *request, const char *path, EncoderInput *input,
                        Dataset *dataset, ExampleSource *examples) {
    TRY(dataset_open(path, request->hints, request->reading, dataset));
    Path beside = dataset_tokenizer_folder(dataset);
    if (strcmp(dataset->tokenizer, BYTES_TOKENIZER) == 0)
        return fail(ERROR_INPUT,
                    "%s is in bytes, which have no mask token; give --tokenizer one that has, such "
                    "as BERT's vocab.txt",
                    path);
    if (dataset->tokenizer[0] && path_is_folder(beside.text))
        TRY(tokenizer_load(beside.text, &input->files, &input->tokenizer));
    else if (request->tokenizer)
        TRY(tokenizer_find(request->tokenizer, &input->files, &input->tokenizer));
    else
        TRY(open_models_tokenizer(request->model, input));
    if (request->tokenizer && !dataset->tokenizer[0])
        attribute(request->tokenizer, tokenizer_fingerprint(input->tokenizer), dataset);
    return text_source_open(dataset, input, examples);
}

Status masked_lm_data_open(const MaskedLmRequest *request, const char *path, Dataset *dataset,
                           ExampleSource *examples, bool *draws_masks) {
    EncoderInput input = {.limits = limits_of(request),
                          .mask_rate =
                              request->mask_rate == AUTO ? USUAL_MASK_RATE : request->mask_rate};
    const ExampleFormat *format = example_files_format(path);
    Status status = format ? open_stored(request, path, format, &input, dataset, examples)
                           : open_text(request, path, &input, dataset, examples);
    if (status == OK && !(format && stored_source_has_masks(examples)))
        *draws_masks = true;
    tokenizer_close(input.tokenizer);
    tokenizer_files_free(&input.files);
    malloc_trim(0);
    return status;
}

Status masked_lm_data_check_rate(double mask_rate, bool draws_masks, const char *path) {
    return mask_rate == AUTO || draws_masks
               ? OK
               : fail(ERROR_INPUT, "--mask-rate has no effect, because %s holds its own masks",
                      path);
}
