#include "engine/run/start.h"

#include <math.h>

#include "base/log.h"
#include "checkpoint/source_weights.h"
#include "engine/run/data/tokenizer_check.h"
#include "shard/cluster/agreement.h"

/* How long a lock's holder may show no life. */
static const double DEAD_HOST_SECONDS = 60;

/* A run keeps the way that it reads its data, until it is given other data. */
static bool keeps_its_data(const Start *start) {
    const Resume *resume = &start->resume;
    if (!resume->found || resume->reset & RESET_DATA)
        return false;
    const Names *paths = &start->settings->data.paths;
    const json_t *saved = json_object_get(resume_saved_settings(resume), "data");
    bool same = (int)json_array_size(saved) == paths->count;
    for (int i = 0; i < paths->count && same; i++) {
        const char *before = json_bytes_value(json_array_get(saved, (size_t)i));
        same = before && path_is_same(before, paths->items[i]);
    }
    return same || !start->settings->resume.accept_changes;
}

static Status refuse_new_tokens(const Start *start) {
    const Names *tokens = &start->settings->data.preparing.added_tokens;
    const json_t *saved = json_object_get(resume_saved_settings(&start->resume), "add-token");
    for (int i = 0; start->resume.found && i < tokens->count; i++) {
        json_t *token = json_bytes(tokens->items[i]);
        bool had = json_lists(saved, token);
        json_decref(token);
        if (!had)
            return fail(ERROR_INPUT,
                        "the run began without --add-token %s, and cannot gain tokens; give it as "
                        "--model to a new run",
                        shell_quoted(tokens->items[i]).text);
    }
    return OK;
}

static Status claim_folder(void *folder) {
    return run_folder_claim(folder);
}

static Status open_data(Start *start) {
    const Checkpoint *resumed = start->resume.found ? &start->resume.checkpoint : NULL;
    DataOwner owner = {.control = start->control,
                       .model = &start->model,
                       .resumed = resumed,
                       .trains = true,
                       .folder = start->folder.path.text,
                       .may_be_unshared = path_is_url(start->folder.checkpoints.text),
                       .claim_folder =
                           control_membership(start->control)->rank == 0 ? claim_folder : NULL,
                       .context = &start->folder};
    if (resumed) {
        TRY(error_context(reading_record_from_json(resumed->manifest, &owner.record), "%s",
                          resumed->folder.text));
        if (!(start->resume.reset & RESET_DATA))
            owner.mask_rate = json_number_value(
                json_object_get(resume_saved_settings(&start->resume), "mask-rate"));
        owner.legacy = keeps_its_data(start) && progress_is_legacy(resumed->manifest);
        owner.record.tables_as_text =
            keeps_its_data(start) && (owner.record.tables_as_text || owner.legacy);
    }
    return run_data_open(&start->settings->data, &owner, &start->data);
}

/* The other ranks wait meanwhile. */
static Status open_folder(const StartSettings *settings, RunFolder *folder) {
    TRY(run_folder_locate(settings->out, settings->checkpoint_dir,
                          resume_is_plain(&settings->resume), folder));
    return run_folder_lock(folder, fmin(DEAD_HOST_SECONDS, settings->timeout / 4));
}

static Status open_sources(Start *start) {
    const StartSettings *settings = start->settings;
    TRY(resume_find(&settings->resume, &start->folder, start->control, NONE_TRIED, &start->resume));
    TRY(refuse_new_tokens(start));
    TRY(origin_open_model(&settings->model, &start->resume, start->control, &start->model,
                          &start->origin));
    if (control_membership(start->control)->rank == 0)
        TRY(export_places_check(&settings->export, start->folder.checkpoints.text,
                                start->resume.checkpoint.step, &start->model, &settings->data));
    return open_data(start);
}

Status start_open(const StartSettings *settings, Control *control, Start *start) {
    *start = (Start){.settings = settings, .control = control};
    RunFolder *folder = &start->folder;
    /* A rank that looked for a folder before it is made might not see it for a while afterwards. */
    if (control_membership(control)->rank == 0)
        TRY(open_folder(settings, folder));
    folder->path = path_format("%s", settings->out);
    TRY(agree_broadcast(control, "the run's folder", &folder->checkpoints,
                        sizeof folder->checkpoints));
    return open_sources(start);
}

Status start_anew(Start *start) {
    run_data_close(&start->data);
    source_close(&start->model);
    start->data = (RunData){0};
    start->resume.anew = true;
    return open_sources(start);
}

Status start_check_tokenizer(Start *start, Failure *damage) {
    SavedTokenizer *tokenizer = &start->tokenizer;
    bool first = control_membership(start->control)->rank == 0, resumed = start->resume.found;
    saved_tokenizer_free(tokenizer);
    Status status = first && resumed
                        ? saved_tokenizer_from_checkpoint(&start->resume.checkpoint, tokenizer)
                        : OK;
    if (status == OK && first && resumed)
        status = saved_carried_verify(&start->resume.checkpoint);
    if (status != OK && status != ERROR_INPUT)
        return status;
    TRY(agree_on_outcome(start->control, "the tokenizer", status, damage));
    if (!first || damage->status != OK)
        return OK;
    if (!resumed)
        TRY(source_tokenizer(&start->model, tokenizer));
    if (!tokenizer->source_config) /* a checkpoint need not have it */
        tokenizer->source_config = json_deep_copy(start->model.file_config);
    TokenizerChoice choice = {.resumed = resumed,
                              .replaces = start->settings->resume.accept_changes,
                              .added_tokens = &start->settings->data.preparing.added_tokens};
    TRY(tokenizer_check_training(&start->data.training, &choice, tokenizer));
    for (int i = 0; i < start->data.evaluation.count; i++)
        TRY(tokenizer_check(&start->data.evaluation.items[i].blend, tokenizer));
    const CompanionSource *companion = &start->companion;
    if (companion->request.name)
        TRY(tokenizer_check_companion(tokenizer, &companion->source, companion->request.role));
    tokenizer_warn_of_class(&start->model.config, tokenizer);
    return OK;
}

Status start_open_weights(Start *start, const TrainerConfig *config, Readers readers,
                          ModelOrigin *origin) {
    ModelSource *model = &start->model;
    model->seed = config->seed;
    TRY(source_open_weights(model, readers));
    TRY(companion_source_open_weights(&start->companion, config,
                                      start->resume.found ? &start->resume.checkpoint : NULL,
                                      readers));
    if (start->resume.found)
        return OK;
    if (param_groups_need_base(&config->param_groups) && config->strategy.save_mode != SAVE_OFF)
        TRY(source_record_base(model, readers));
    return control_membership(start->control)->rank == 0 ? origin_of(model, origin) : OK;
}

Status start_skip_checkpoint(Start *start, const Failure *damage) {
    Resume *resume = &start->resume;
    log_warning("skipping %s: %s", resume->checkpoint.folder.text, damage->message);
    TRY(resume_find(&start->settings->resume, &start->folder, start->control,
                    resume->checkpoint.step, resume));
    return resume->found ? origin_follow(start->settings->model.name, resume, &start->model) : OK;
}

void start_close(Start *start) {
    saved_tokenizer_free(&start->tokenizer);
    checkpoint_close(&start->resume.checkpoint);
    run_data_close(&start->data);
    companion_source_close(&start->companion);
    source_close(&start->model);
    run_folder_close(&start->folder);
}
