/* Which checkpoint a launch starts from. Rank 0 decides, and every rank opens its choice. */
#include <stdlib.h>

#include "base/log.h"
#include "engine/run/run.h"
#include "shard/cluster/agreement.h"

typedef struct {
    bool found, branching;
    Path path;
} Choice;

static bool resumes_from_path(const Options *options) {
    return strcmp(options->resume, "auto") != 0 && strcmp(options->resume, "never") != 0;
}

/* The link to the best checkpoint moves, and a request for it must stay the same request. */
static Path lasting_name(const char *path) {
    if (strcmp(path_name(path).text, BEST_LINK) != 0)
        return path_absolute(path);
    return path_join(path_absolute(path_parent(path).text).text, BEST_LINK);
}

json_t *run_branch_request(const Options *options) {
    if (!resumes_from_path(options) && !options->reset)
        return NULL;
    json_t *parts = json_array();
    for (int bit = 0; options->reset >> bit; bit++)
        if (options->reset >> bit & 1)
            json_array_append_new(parts, json_string(option_choice("reset", bit).text));
    return json_pack("{s:o, s:o}", "resume",
                     resumes_from_path(options) ? json_text(lasting_name(options->resume).text)
                                                : json_null(),
                     "reset", parts);
}

static bool lists(const json_t *manifest, const json_t *request) {
    const json_t *branches = json_object_get(manifest, "branches");
    for (size_t i = 0; i < json_array_size(branches); i++)
        if (json_equal(json_array_get(branches, i), request))
            return true;
    return false;
}

/* The newest in `folder` before `tried` whose manifest is sound. `any` says if there were any at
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

static Status none_is_sound(const char *folder) {
    return fail(ERROR_INPUT,
                "no checkpoint in %s is sound; restore one, or move them away to start afresh",
                folder);
}

static Status open_given(const char *path, int64_t tried, Checkpoint *checkpoint) {
    if (is_checkpoint(path))
        return tried < 0 ? checkpoint_open(path, checkpoint)
                         : fail(ERROR_INPUT, "--resume %s is damaged", path);
    bool any;
    TRY(newest_readable(catalog_of(path).text, tried, checkpoint, &any));
    if (!checkpoint->manifest)
        return any ? none_is_sound(path)
                   : fail(ERROR_INPUT, "--resume %s is neither a checkpoint nor a run that has one",
                          path);
    return OK;
}

static Status choose(Run *run, int64_t tried, const json_t *request, Checkpoint *checkpoint,
                     Choice *choice) {
    const Options *options = run->given;
    const char *folder = run->folder.checkpoints.text;
    bool from_path = run->branching && resumes_from_path(options), any = false;
    if (!from_path)
        TRY(newest_readable(folder, tried, checkpoint, &any));
    if (any && strcmp(options->resume, "never") == 0)
        return fail(ERROR_INPUT, "--resume never, but %s holds a checkpoint; give another --out",
                    folder);

    choice->branching = request && !lists(checkpoint->manifest, request);
    if (choice->branching && resumes_from_path(options)) {
        checkpoint_close(checkpoint);
        TRY(open_given(options->resume, from_path ? tried : -1, checkpoint));
    } else if (any && !checkpoint->manifest) {
        return none_is_sound(folder);
    } else if (request && !checkpoint->manifest) {
        return fail(ERROR_INPUT,
                    "--reset needs a checkpoint to start from, and %s has none; add --resume PATH",
                    options->out);
    }
    choice->found = checkpoint->manifest != NULL;
    choice->path = checkpoint->folder;
    return OK;
}

Status run_find_checkpoint(Run *run, int64_t tried) {
    Choice choice = {0};
    checkpoint_close(&run->checkpoint);
    if (run->job.self->rank == 0) {
        json_t *request = run_branch_request(run->given);
        Status status = choose(run, tried, request, &run->checkpoint, &choice);
        json_decref(request);
        TRY(status);
    }
    TRY(agree_broadcast(run->job.control, "the checkpoint to resume", &choice, sizeof choice));
    run->resumed = choice.found;
    run->branching = choice.branching;
    if (choice.found && run->job.self->rank != 0)
        return error_context(checkpoint_open(choice.path.text, &run->checkpoint),
                             "all ranks must share the run's file system");
    return OK;
}
