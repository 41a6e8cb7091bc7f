#include "engine/run/data/objective_data.h"

Status objective_for_model(int64_t given, const ModelConfig *model, int64_t *kind) {
    (void)model;
    *kind = given;
    if (given != AUTO && given != OBJECTIVE_NEXT_TOKEN)
        return fail(ERROR_INPUT, "this --objective cannot be trained yet");
    return OK;
}

typedef struct {
    ObjectiveData *data;
    TokenHints hints;
} Opening;

static Status open_source(void *context, const char *path, Dataset *dataset,
                          ExampleSource *examples) {
    const Opening *opening = context;
    ObjectiveData *data = opening->data;
    (void)examples;
    TRY(dataset_open(path, opening->hints, data->reading, dataset));
    if (data->kind == AUTO)
        data->kind = OBJECTIVE_NEXT_TOKEN;
    return OK;
}

Status objective_data_open(ObjectiveData *data, const BlendSettings *settings, const Names *paths,
                           Blend *blend) {
    Opening opening = {data, blend_hints(settings, data->vocabulary)};
    return blend_open_with(settings, paths, open_source, &opening, blend);
}
