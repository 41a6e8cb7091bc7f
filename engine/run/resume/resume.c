#include "engine/run/resume/resume.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/log.h"
#include "checkpoint/sharded/catalog.h"
#include "engine/run/files/lineage.h"
#include "engine/run/resume/recorded_layout.h"
#include "shard/cluster/agreement.h"

typedef struct {
    bool found, branching;
    int64_t keep;
    Path path;
} Choice;

static bool resumes_from_path(const ResumeSettings *settings) {
    return strcmp(settings->from, "auto") != 0 && strcmp(settings->from, "never") != 0;
}

bool resume_is_plain(const ResumeSettings *settings) {
    return !resumes_from_path(settings) && !settings->reset && !settings->accept_changes;
}

/* The link to the best checkpoint moves, and a request for it must stay the same request. */
static Path lasting_name(const char *path) {
    if (strcmp(path_name(path).text, BEST_LINK) != 0)
        return path_absolute(path);
    return path_join(path_absolute(path_parent(path).text).text, BEST_LINK);
}

json_t *resume_request(const ResumeSettings *settings) {
    static const char *const names[] = {"optimizer", "schedule", "data"};
    if (!resumes_from_path(settings) && !settings->reset)
        return NULL;
    json_t *parts = json_array();
    for (int bit = 0; bit < COUNT_OF(names); bit++)
        if (settings->reset >> bit & 1)
            json_array_append_new(parts, json_string(names[bit]));
    return json_pack("{s:o, s:o}", "resume",
                     resumes_from_path(settings) ? json_text(lasting_name(settings->from).text)
                                                 : json_null(),
                     "reset", parts);
}

static json_t *content_of(const json_t *manifest) {
    return json_object_get(json_array_get(json_object_get(manifest, "files"), 0),
                           "footer_checksum");
}

json_t *resume_request_in_full(const ResumeSettings *settings, const Resume *resume) {
    json_t *request = resume_request(settings);
    if (resumes_from_path(settings))
        json_object_update_new(request,
                               json_pack("{s:o, s:O*}", "typed", json_bytes(settings->from),
                                         "content", content_of(resume->checkpoint.manifest)));
    return request;
}

/* A run, a link and a run's own step change as that run goes on, but a copy changes only when
 * someone puts another in its place. */
static bool was_replaced(const char *path, const json_t *done, bool is_same_place) {
    Path name = path_name(path), entry = path_join(path_parent(path).text, name.text);
    struct stat info;
    json_t *manifest;
    if ((is_same_place && strncmp(name.text, "step-", 5) == 0) || !json_present(done, "content") ||
        lstat(entry.text, &info) != 0 || S_ISLNK(info.st_mode) ||
        manifest_read(path, &manifest, &(bool){false}) != OK)
        return false;
    bool replaced = !json_equal(content_of(manifest), json_object_get(done, "content"));
    json_decref(manifest);
    return replaced;
}

/* The same words are the same request, wherever the folders have moved since. */
static bool repeats(const ResumeSettings *settings, const json_t *request, const json_t *done) {
    const char *typed = json_bytes_value(json_object_get(done, "typed"));
    bool is_same_place =
        json_equal(json_object_get(request, "resume"), json_object_get(done, "resume"));
    return json_equal(json_object_get(request, "reset"), json_object_get(done, "reset")) &&
           (is_same_place || (typed && strcmp(typed, settings->from) == 0)) &&
           !was_replaced(settings->from, done, is_same_place);
}

static bool is_carried_out(const ResumeSettings *settings, const json_t *request,
                           const json_t *manifest) {
    json_t *lineage = lineage_of(manifest);
    const json_t *done = lineage_requests(lineage);
    bool found = false;
    for (size_t i = 0; i < json_array_size(done) && !found; i++)
        found = repeats(settings, request, json_array_get(done, i));
    json_decref(lineage);
    return found;
}

/* The newest in `folder` before `tried` whose manifest is valid. `any` says if there were any at
 * all. Finding one from a later version is a failure, because going back would set it aside. */
static Status newest_readable(const char *folder, int64_t tried, Checkpoint *checkpoint,
                              bool *any) {
    Catalog catalog;
    TRY(catalog_list(folder, &catalog));
    Status status = OK;
    *any = catalog.count > 0;
    for (int i = 0; i < catalog.count && status == OK && !checkpoint->manifest; i++) {
        if (tried >= 0 && catalog.steps[i] >= tried)
            continue;
        Path path = catalog_path(folder, catalog.steps[i]);
        status = checkpoint_open(path.text, checkpoint);
        if (status == OK && checkpoint->step != catalog.steps[i])
            status = fail(ERROR_INPUT, "it holds step %lld", (long long)checkpoint->step);
        if (status == ERROR_INPUT && !checkpoint->too_new) {
            log_warning("skipping %s: %s", path.text, error_message());
            checkpoint_close(checkpoint);
            status = OK;
        }
    }
    free(catalog.steps);
    return status;
}

static Status none_is_valid(const char *folder) {
    return fail(ERROR_INPUT,
                "no checkpoint in %s is valid; restore one, or move them away to start afresh",
                folder);
}

static Status open_given(const char *given, int64_t tried, Checkpoint *checkpoint) {
    Path followed;
    TRY(catalog_follow(given, &followed));
    const char *path = followed.text;
    if (is_checkpoint(path))
        return tried < 0 ? checkpoint_open(path, checkpoint)
                         : fail(ERROR_INPUT, "--resume %s is damaged", path);
    bool any;
    TRY(newest_readable(catalog_of(path).text, tried, checkpoint, &any));
    if (!checkpoint->manifest)
        return any ? none_is_valid(path)
                   : fail(ERROR_INPUT, "--resume %s is neither a checkpoint nor a run that has one",
                          path);
    return OK;
}

static Status choose(const ResumeSettings *settings, const RunFolder *run, int64_t tried,
                     const json_t *request, Resume *resume, Choice *choice) {
    Checkpoint *checkpoint = &resume->checkpoint;
    const char *folder = run->checkpoints.text;
    bool from_path = resume->branching && resumes_from_path(settings), any = false;
    if (!from_path)
        TRY(newest_readable(folder, tried, checkpoint, &any));
    if (any && strcmp(settings->from, "never") == 0)
        return fail(ERROR_INPUT, "--resume never, but %s holds a checkpoint; give another --out",
                    folder);

    (void)json_optional_integer(resume_saved_settings(resume), "keep", 0, INT32_MAX, &choice->keep);
    choice->branching =
        request && (resume->anew || !is_carried_out(settings, request, checkpoint->manifest));
    if (choice->branching && resumes_from_path(settings)) {
        checkpoint_close(checkpoint);
        TRY(open_given(settings->from, from_path ? tried : -1, checkpoint));
    } else if (any && !checkpoint->manifest) {
        return none_is_valid(folder);
    } else if (request && !checkpoint->manifest) {
        return fail(ERROR_INPUT,
                    "--reset needs a checkpoint to start from, and %s has none; add --resume PATH",
                    run->path.text);
    }
    choice->found = checkpoint->manifest != NULL;
    choice->path = checkpoint->folder;
    return OK;
}

Status resume_find(const ResumeSettings *settings, const RunFolder *folder, Control *control,
                   int64_t tried, Resume *resume) {
    Choice choice = {.keep = resume->found ? resume->keep : AUTO};
    bool first = control_membership(control)->rank == 0;
    checkpoint_close(&resume->checkpoint);
    if (first) {
        json_t *request = resume_request(settings);
        Status status = choose(settings, folder, tried, request, resume, &choice);
        json_decref(request);
        TRY(status);
    }
    TRY(agree_broadcast(control, "the checkpoint to resume", &choice, sizeof choice));
    resume->found = choice.found;
    resume->keep = choice.keep;
    resume->branching = choice.branching;
    resume->reset = choice.branching ? settings->reset : 0;
    if (choice.found && !first)
        return error_context(checkpoint_open(choice.path.text, &resume->checkpoint),
                             "all ranks must share the run's file system");
    return OK;
}

const json_t *resume_saved_settings(const Resume *resume) {
    return json_object_get(resume->checkpoint.manifest, "settings");
}

static int64_t integer_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

Strategy resume_strategy(const Resume *resume, const TrainerConfig *config) {
    Strategy strategy = config->strategy;
    const json_t *saved = resume_saved_settings(resume);
    const json_t *layout = json_object_get(resume->checkpoint.manifest, "layout");
    if (integer_at(saved, "seq-len") != config->seq_len ||
        integer_at(saved, "global-batch") != config->global_batch ||
        !recorded_layout_adopt(layout, config->ranks, &strategy))
        return strategy;
    if (strategy.shard == AUTO && integer_at(saved, "shard") > 0)
        strategy.shard = integer_at(saved, "shard");
    if (strategy.micro_batch == AUTO && integer_at(saved, "micro-batch") > 0)
        strategy.micro_batch = integer_at(saved, "micro-batch");
    const char *recompute = json_string_value(json_object_get(saved, "recompute"));
    for (Recompute mode = RECOMPUTE_NONE; recompute && mode <= RECOMPUTE_FULL; mode++)
        if (strategy.recompute == AUTO && strcmp(recompute, recompute_name(mode)) == 0)
            strategy.recompute = mode;
    /* It decides the order in which a stage's gradients are summed. */
    const char *reshard = json_string_value(json_object_get(saved, "reshard-after-forward"));
    if (strategy.reshard_after_forward == AUTO && strategy.pipeline > 1 && reshard)
        strategy.reshard_after_forward = strcmp(reshard, "on") == 0;
    return strategy;
}
