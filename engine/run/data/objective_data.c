#include "engine/run/data/objective_data.h"

#include <sys/stat.h>

#include "data/examples/pairs.h"
#include "data/formats/listing.h"
#include "data/selection/corpus_files.h"
#include "engine/run/data/masked_lm_data.h"
#include "models/config/family.h"

Status objective_for_model(int64_t given, const ModelConfig *model, int64_t *kind) {
    bool is_encoder = model_is_encoder(model);
    *kind = is_encoder ? OBJECTIVE_MASKED_LM : given;
    if (is_encoder && given != AUTO && given != OBJECTIVE_MASKED_LM)
        return fail(ERROR_INPUT,
                    "--objective %s needs a decoder, and a %s model is an encoder, which sees the "
                    "tokens that it would have to predict; it takes masked-lm",
                    given == OBJECTIVE_NEXT_TOKEN ? "next-token" : "preference",
                    model->family->name);
    if (!is_encoder && given == OBJECTIVE_MASKED_LM)
        return fail(ERROR_INPUT,
                    "--objective masked-lm needs an encoder, such as BERT or RoBERTa, and a %s "
                    "model is a decoder",
                    model->family->name);
    return OK;
}

static bool is_regular(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

bool objective_data_has_pairs(const char *name, const PreparingSettings *preparing,
                              TokenHints hints) {
    if (path_is_url(name) || (path_exists(name) && !is_regular(name) && !path_is_folder(name)))
        return false;
    Selection found = {0};
    bool is_raw = listing_is_raw(name, hints), paired = false;
    Status status = is_raw ? corpus_files_list(&(Names){(char **)&name, 1}, NULL, &found)
                           : listing_find(name, &found);
    const char *first = status == OK && found.files.count > 0 ? found.files.items[0] : "";
    TokenFile file;
    if (is_regular(first) && is_raw) {
        paired = preparing_finds_pairs(preparing, first);
    } else if (is_regular(first) && token_file_open(first, hints, &file) == OK) {
        paired = file.paired;
        token_file_close(&file);
    }
    selection_free(&found);
    return paired;
}

typedef struct {
    ObjectiveData *data;
    TokenHints hints;
} Opening;

static Status open_masked_lm(const Opening *opening, const char *path, Dataset *dataset,
                             ExampleSource *examples) {
    ObjectiveData *data = opening->data;
    double rate = data->settings->mask_rate, earlier = data->earlier_mask_rate;
    MaskedLmRequest request = {data->model, data->preparing->tokenizer,
                               rate == AUTO && earlier > 0 ? earlier : rate, opening->hints,
                               data->reading};
    return masked_lm_data_open(&request, path, dataset, examples, &data->draws_masks);
}

static Status open_source(void *context, const char *path, Dataset *dataset,
                          ExampleSource *examples) {
    const Opening *opening = context;
    ObjectiveData *data = opening->data;
    if (data->kind == OBJECTIVE_MASKED_LM)
        return open_masked_lm(opening, path, dataset, examples);
    TRY(dataset_open(path, opening->hints, data->reading, dataset));
    if (data->kind == AUTO)
        data->kind = dataset->paired ? OBJECTIVE_PREFERENCE : OBJECTIVE_NEXT_TOKEN;
    if (dataset->paired && data->kind != OBJECTIVE_PREFERENCE)
        return fail(ERROR_INPUT,
                    "%s holds pairs of preferences, and the objective is next-token; to train on "
                    "the chosen answers alone, give --column completion=chosen, or --column "
                    "messages=chosen for whole conversations",
                    path);
    if (!dataset->paired && data->kind == OBJECTIVE_PREFERENCE)
        return fail(
            ERROR_INPUT,
            "%s holds no pairs of chosen and rejected answers, and the objective is preference",
            path);
    if (dataset->paired)
        *examples = pairs_open(dataset);
    return OK;
}

Status objective_data_open(ObjectiveData *data, const BlendSettings *settings, const Names *paths,
                           Blend *blend) {
    Opening opening = {data, blend_hints(settings, data->vocabulary)};
    TRY(blend_open_with(settings, paths, open_source, &opening, blend));
    if (data->kind != OBJECTIVE_MASKED_LM)
        return OK;
    return masked_lm_data_check_rate(data->settings->mask_rate, data->draws_masks, paths->items[0]);
}
