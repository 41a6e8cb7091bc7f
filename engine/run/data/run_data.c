#include "engine/run/data/run_data.h"

#include "base/log.h"
#include "shard/cluster/agreement.h"

/* A set of its own is whole, and a part of several sources takes each by its size. */
static Status open_set(const DataSettings *settings, Inputs *inputs, const Names *training,
                       ObjectiveData objective, EvaluationSet *set) {
    BlendSettings own = {.split = set->path ? NULL : settings->blend.split,
                         .token_bytes = settings->blend.token_bytes};
    if (!set->path)
        return objective_data_open(&objective, &own, training, &set->blend);
    objective.reading = (Reading){set->part == PART_TEST ? SPLIT_TEST : SPLIT_VALIDATION,
                                  .legacy = objective.reading.legacy};
    Names paths = {0};
    Status status = inputs_locate(inputs, set->path, objective.reading, &paths);
    if (status == OK)
        status = objective_data_open(&objective, &own, &paths, &set->blend);
    names_free(&paths);
    return status;
}

static Status find_vocabulary(const DataSettings *settings, const DataOwner *owner,
                              const Names *paths, RunVocabulary *vocabulary) {
    if (owner->resumed) {
        *vocabulary = (RunVocabulary){.rows = owner->resumed->config.vocabulary};
        return OK;
    }
    if (control_membership(owner->control)->rank == 0)
        TRY(run_vocabulary_find(owner->model, paths, &settings->preparing, vocabulary));
    return agree_broadcast(owner->control, "the vocabulary", vocabulary, sizeof *vocabulary);
}

Status run_data_open(const DataSettings *settings, const DataOwner *owner, RunData *data) {
    int64_t vocabulary = owner->model->config.vocabulary;
    Status status;
    Names paths = {0}, evaluated = {0};
    Reading reading = {SPLIT_TRAIN, &evaluated, owner->legacy};
    Inputs inputs = {.settings = &settings->preparing,
                     .deciding = &settings->deciding,
                     .owner = owner,
                     .hints = blend_hints(&settings->blend, vocabulary),
                     .several = settings->paths.count + settings->evaluation.validation.count > 1 ||
                                settings->evaluation.test.count > 0};
    ObjectiveData objective = {.settings = &settings->objective,
                               .preparing = &settings->preparing,
                               .model = owner->model,
                               .reading = reading,
                               .earlier_mask_rate = owner->mask_rate};
    *data = (RunData){0};
    TRY(objective_for_model(settings->objective.objective, &owner->model->config, &objective.kind));
    if (reading.legacy)
        log_info("the data is read as the earlier version that began this run read it: every file "
                 "of a folder, and no field of a row but its content");
    evaluation_files(&settings->evaluation, inputs.hints, reading.legacy, &evaluated);
    for (int i = 0; i < settings->paths.count; i++)
        TRY_OR_DONE(inputs_locate(&inputs, settings->paths.items[i], reading, &paths));
    TRY_OR_DONE(find_vocabulary(settings, owner, &paths, &data->vocabulary));
    objective.vocabulary = data->vocabulary.rows;
    TRY_OR_DONE(objective_data_open(&objective, &settings->blend, &paths, &data->training));
    data->objective = (ObjectiveKind)objective.kind;
    TRY_OR_DONE(evaluation_sets_list(&settings->evaluation, &settings->blend, &data->evaluation));
    for (int i = 0; i < data->evaluation.count; i++)
        TRY_OR_DONE(open_set(settings, &inputs, &paths, objective, &data->evaluation.items[i]));
    status = inputs_finish(&inputs, &data->record);
done:
    names_free(&paths);
    names_free(&evaluated);
    return status;
}

Status run_data_cut(RunData *data, RowShape shape) {
    TRY(blend_cut(&data->training, shape, PART_TRAIN));
    return evaluation_sets_cut(&data->evaluation, shape);
}

void run_data_close(RunData *data) {
    evaluation_sets_close(&data->evaluation);
    blend_close(&data->training);
}
