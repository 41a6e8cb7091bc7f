#include "engine/run/data/objective_data.h"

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
    if (given == OBJECTIVE_PREFERENCE)
        return fail(ERROR_INPUT, "this --objective cannot be trained yet");
    return OK;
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
        data->kind = OBJECTIVE_NEXT_TOKEN;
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
