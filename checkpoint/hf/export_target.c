#include "checkpoint/hf/export_target.h"

#include "base/output/place.h"
#include "base/output/stamp.h"
#include "checkpoint/hf/export_config.h"
#include "checkpoint/hf/export_contents.h"
#include "checkpoint/safetensors/safetensors.h"

/* The latest entry of `made` that is at the target; NULL for none. */
static const json_t *find_made(const json_t *present, const json_t *made) {
    for (size_t i = json_array_size(made); i-- > 0;)
        if (export_stems_from(present, json_object_get(json_array_get(made, i), STAMP_FILES)))
            return json_array_get(made, i);
    return NULL;
}

Status export_target_check(const char *target, const json_t *made) {
    if (!path_exists(target))
        return place_check(target, !export_is_archive(target));
    if (export_is_archive(target) && !export_is_recognised(target))
        return fail(ERROR_INPUT, "%s exists, and export did not write it; give a new name", target);
    if (!export_is_archive(target) && !path_is_folder(target))
        return fail(ERROR_INPUT, "%s is a file; give a folder, or a name that ends in .tar.gz",
                    target);
    Failure foreign = {0};
    if (!export_is_archive(target) && draft_check_whole(target) == OK)
        failure_keep(&foreign, export_check_folder(target));
    if (foreign.status != OK) {
        json_t *present = json_array_size(made) ? export_inventory(target, true) : NULL;
        bool own = find_made(present, made);
        json_decref(present);
        if (!own)
            return failure_raise(&foreign);
    }
    /* A run's own export may have been made read-only, and may need no change. */
    return json_array_size(made) ? OK : place_check(target, !export_is_archive(target));
}

bool export_target_holds(const char *target, const json_t *files) {
    json_t *present = export_inventory(target, true), *value;
    bool holds = export_has_weights_of(present, files);
    const char *name;
    json_object_foreach((json_t *)files, name, value) {
        holds &= json_object_get(present, name) != NULL;
    }
    json_decref(present);
    return holds;
}

bool export_target_is_settled(const char *target) {
    return !draft_exists(target, DRAFT_SUFFIX) &&
           (export_is_archive(target)
                ? path_exists(target)
                : path_exists(path_join(target, CONFIG_NAME).text) ||
                      path_exists(path_join(target, ADAPTER_CONFIG_NAME).text));
}

Path export_target_owner(const char *target) {
    json_t *stamp = export_target_is_settled(target) ? stamp_read(target) : NULL;
    const char *owner = json_bytes_value(json_object_get(stamp, "checkpoints"));
    Path path = path_format("%s", owner ? owner : "");
    json_decref(stamp);
    return path;
}

typedef struct {
    const json_t *present, *fresh;
    const json_t *earlier; /* what was written there, before any change by the user */
    bool superseded;       /* so its files may be deleted */
    bool same_weights;
} Replacement;

/* An export that is set aside takes all its files along. */
static bool stays(const Replacement *change, const char *name) {
    return (change->same_weights || change->superseded) && json_object_get(change->present, name) &&
           (inventory_agrees(change->fresh, change->present, name) ||
            inventory_agrees(change->fresh, change->earlier, name));
}

static bool goes(const Replacement *change, const char *name) {
    return json_object_get(change->present, name) && !stays(change, name) &&
           (json_object_get(change->fresh, name) || json_object_get(change->earlier, name));
}

static bool changes_anything(const Replacement *change) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)change->fresh, name, value) {
        if (!stays(change, name))
            return true;
    }
    json_object_foreach((json_t *)change->present, name, value) {
        if (goes(change, name))
            return true;
    }
    return false;
}

static void plan_retiring(const Replacement *change, bool configs, Draft *draft) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)change->present, name, value) {
        bool deleted =
            change->superseded && inventory_agrees(change->present, change->earlier, name);
        if (export_is_config(name) == configs && goes(change, name))
            draft_retire(draft, name, deleted ? FATE_DELETE : FATE_SET_ASIDE);
        else if (configs && export_is_config(name) && stays(change, name))
            draft_retire(draft, name, FATE_WITHHOLD);
    }
}

static void plan_installing(const Replacement *change, bool configs, Draft *draft) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)change->fresh, name, value) {
        if (export_is_config(name) == configs && (configs || !stays(change, name)))
            draft_install(draft, name);
    }
}

/* No program takes a folder without a config for a model, so that goes first and comes last. */
static Status replace_folder(const Replacement *change, Draft *draft) {
    plan_retiring(change, true, draft);
    plan_retiring(change, false, draft);
    plan_installing(change, false, draft);
    plan_installing(change, true, draft);
    return draft_publish(draft);
}

static Status replace_archive(const Replacement *change, const char *suffix, ExportWriter *writer) {
    const char *target = writer->draft.target.text;
    Path archive = export_writer_archive(writer);
    if (path_exists(target)) {
        TRY(place_copy_access(target, archive.text));
        if (!change->superseded || !json_equal(change->present, change->earlier))
            TRY(draft_set_aside(target, path_has_suffix(target, suffix) ? suffix : ""));
    }
    return export_writer_commit_archive(writer);
}

static int64_t step_of(const json_t *entry) {
    return json_integer_value(json_object_get(entry, "step"));
}

/* A run goes by its own list, and `export` by the stamp. */
static void find_earlier(const ExportedModel *model, const ExportClaim *claim, const json_t *stamp,
                         Replacement *change) {
    const json_t *made = claim ? find_made(change->present, claim->made) : NULL,
                 *stamped = json_object_get(stamp, STAMP_FILES);
    uint64_t line = 0;
    (void)json_need_hex(stamp, "line", &line);
    if (made) {
        change->earlier = json_object_get(made, STAMP_FILES);
        change->superseded = claim->supersedes && step_of(made) <= model->step;
    } else if (export_stems_from(change->present, stamped)) {
        change->earlier = stamped;
        change->superseded = !claim && line && line == model->line && step_of(stamp) <= model->step;
    } else if (change->same_weights) {
        change->earlier = claim ? change->fresh : NULL;
    } else {
        change->earlier = change->present;
    }
}

static json_t *new_stamp(const ExportedModel *model, const ExportClaim *claim, json_t *files) {
    if (claim)
        return json_pack("{s:o, s:O}", "checkpoints", json_bytes(claim->checkpoints), STAMP_FILES,
                         files);
    return json_pack("{s:o, s:I, s:O}", "line", json_hex(model->line), "step",
                     (json_int_t)model->step, STAMP_FILES, files);
}

Status export_target_publish(const ExportedModel *model, const ExportRequest *request,
                             ExportWriter *writer) {
    const char *target = request->target;
    const ExportClaim *claim = request->claim;
    /* Someone may have put a file there in the meantime. */
    TRY(export_target_check(target, claim ? claim->made : NULL));
    if (claim)
        TRY(claim->announce(claim->context, writer->files));
    json_t *present = export_inventory(target, true), *stamp = stamp_read(target);
    Replacement change = {present, writer->files,
                          .same_weights = export_has_weights_of(present, writer->files)};
    find_earlier(model, claim, stamp, &change);
    bool changes = changes_anything(&change);
    Status status = !changes ? OK
                    : export_is_archive(target)
                        ? replace_archive(&change, export_writer_suffix(target), writer)
                        : replace_folder(&change, &writer->draft);
    if (status == OK && (changes || claim || !json_present(stamp, "checkpoints")))
        stamp_write(target, new_stamp(model, claim, writer->files));
    json_decref(present);
    json_decref(stamp);
    return status;
}

static Status empty_folder(const char *target, const json_t *files) {
    Draft draft;
    Status status = draft_open(target, DRAFT_SUFFIX, "process", &draft);
    json_t *present = export_inventory(target, false);
    if (status == OK)
        status =
            replace_folder(&(Replacement){present, .earlier = files ? files : present}, &draft);
    json_decref(present);
    draft_close(&draft, false);
    return status;
}

/* The stamp spares a roll-back the reading of every abandoned export. */
static bool is_export_of(const char *target, const json_t *files) {
    if (!files)
        return export_is_recognised(target);
    json_t *stamp = stamp_read(target);
    bool stamped = json_equal(json_object_get(stamp, STAMP_FILES), files);
    json_t *present = stamped ? NULL : export_inventory(target, true);
    bool same = stamped || export_stems_from(present, files);
    json_decref(stamp);
    json_decref(present);
    return same;
}

Status export_target_set_aside(const char *target, const json_t *files, bool keep_folder) {
    if (draft_exists(target, DRAFT_SUFFIX))
        TRY(draft_settle(target, DRAFT_SUFFIX));
    if (!path_exists(target) || !is_export_of(target, files))
        return OK;
    return !export_is_archive(target) && (keep_folder || !place_has_room_beside(target))
               ? empty_folder(target, files)
               : draft_set_aside(path_absolute(target).text, export_writer_suffix(target));
}
