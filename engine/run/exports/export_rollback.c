#include "engine/run/exports/export_rollback.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/output/place.h"
#include "base/output/stamp.h"
#include "checkpoint/hf/export_target.h"
#include "checkpoint/source_export.h"
#include "engine/run/exports/export_record.h"
#include "engine/run/exports/export_steps.h"
#include "engine/run/files/owner.h"

typedef struct {
    const char *checkpoints;
    int64_t shared;
    const ModelSource *model;
} Rollback;

static bool may_move(const Rollback *rollback, const char *target) {
    if (export_record_rival(rollback->checkpoints, target).text[0] ||
        source_spare(rollback->model, target) != OK)
        return false;
    if (path_is_url(target) || !path_exists(target) ||
        place_check(target, path_is_folder(target)) == OK)
        return true;
    log_warning("%s is of an abandoned step, and stays: %s", target, error_message());
    return false;
}

static bool is_abandoned(const Rollback *rollback, const json_t *entry) {
    return json_integer_value(json_object_get(entry, "step")) > rollback->shared;
}

/* The folder of the last export stays, and an entry without files keeps it the run's own. */
static Status set_listed_aside(const Rollback *rollback, const char *target, json_t *entries) {
    Status status = OK;
    json_t *kept = json_array(), *entry;
    size_t i;
    json_array_foreach(entries, i, entry) {
        if (!is_abandoned(rollback, entry))
            json_array_append(kept, entry);
    }
    if (json_array_size(kept) == json_array_size(entries))
        goto done;
    bool keep_folder = !json_is_true(json_object_get(json_array_get(entries, 0), "on_the_way"));
    if (keep_folder) {
        json_t *vacancy = json_pack("{s:i, s:{}}", "step", -1, STAMP_FILES);
        json_array_insert(kept, 0, vacancy);
        json_array_insert_new(entries, 0, vacancy);
        TRY_OR_DONE(export_record_put(rollback->checkpoints, target, json_incref(entries)));
    }
    json_array_foreach(entries, i, entry) {
        const json_t *files = json_object_get(entry, STAMP_FILES);
        if (is_abandoned(rollback, entry) && may_move(rollback, target))
            TRY_OR_DONE(export_target_set_aside(target, files, keep_folder));
    }
    status = export_record_put(rollback->checkpoints, target, json_incref(kept));
done:
    json_decref(kept);
    return status;
}

/* Those of a version that kept no record, of a run that has moved, and drafts. */
static Status set_unlisted_aside(const Rollback *rollback, const char *target, int64_t newest) {
    if (!target)
        return OK;
    Status status = draft_exists(target, DRAFT_SUFFIX) ? draft_settle(target, DRAFT_SUFFIX) : OK;
    Catalog present = export_steps_present(target);
    for (int i = 0; i < present.count && status == OK; i++) {
        int64_t step = present.steps[i];
        Path path = export_step_path(target, step);
        if (step > rollback->shared && step <= newest && may_move(rollback, path.text))
            status = export_target_set_aside(path.text, NULL, false);
    }
    free(present.steps);
    return status;
}

Status export_rollback(const char *checkpoints, int64_t shared, const char *target,
                       const ModelSource *model) {
    Status status;
    Rollback rollback = {checkpoints, shared, model};
    Catalog catalog = {0};
    json_t *record, *entries, *manifest = NULL;
    const char *listed;
    TRY(export_record_read(checkpoints, &record));
    json_object_foreach(record, listed, entries) {
        TRY_OR_DONE(set_listed_aside(&rollback, export_record_target(listed).text, entries));
    }
    TRY_OR_DONE(catalog_list(checkpoints, &catalog));
    if (catalog.count == 0 || catalog.steps[0] <= shared)
        goto done;
    int64_t newest = catalog.steps[0];
    (void)manifest_read(catalog_path(checkpoints, newest).text, &manifest, &(bool){false});
    if (owner_is_original(manifest, checkpoints))
        goto done;
    const char *saved =
        json_bytes_value(json_object_get(json_object_get(manifest, "settings"), "export"));
    TRY_OR_DONE(set_unlisted_aside(&rollback, saved, newest));
    status = set_unlisted_aside(&rollback, target, newest);
done:
    free(catalog.steps);
    json_decref(record);
    json_decref(manifest);
    return error_context(status, "the exports of the abandoned steps were not set aside");
}
