#include "checkpoint/hf/export_target.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/output/place.h"
#include "base/output/stamp.h"
#include "checkpoint/hf/export_config.h"
#include "checkpoint/hf/safetensors.h"

enum { MAX_CONFIG_BYTES = 1 << 22 };

static bool is_archive(const char *target) {
    return *export_writer_suffix(target);
}

static bool is_weights(const char *name) {
    return strcmp(name, SAFETENSORS_NAME) == 0 || strcmp(name, SAFETENSORS_INDEX_NAME) == 0 ||
           strcmp(name, ADAPTER_WEIGHTS_NAME) == 0 ||
           fnmatch("model-[0-9]*-of-[0-9]*[0-9].safetensors", name, 0) == 0;
}

/* No program takes a folder without one for a model, so it goes first and comes last. */
static bool is_config(const char *name) {
    return strcmp(name, CONFIG_NAME) == 0 || strcmp(name, ADAPTER_CONFIG_NAME) == 0;
}

static bool is_exported_name(const char *name) {
    return is_weights(name) || is_config(name) || tokenizer_file_is_known(name);
}

/* The steps of --export-every lie inside a target that has no room beside it. */
static bool is_passed_over(const char *folder, const char *name) {
    return draft_ignores(name) ||
           (fnmatch("*-step-[0-9]*[0-9]", name, 0) == 0 && !place_has_room_beside(folder));
}

static Status list_files(const char *folder, Names *files) {
    Names names, templates = {0};
    Status status = folder_list(folder, &names);
    for (int i = 0; i < names.count && status == OK; i++) {
        Path path = path_join(folder, names.items[i]);
        if (strcmp(names.items[i], TEMPLATES_FOLDER) == 0 && path_is_folder(path.text))
            status = folder_list(path.text, &templates);
        else if (!is_passed_over(folder, names.items[i]))
            names_add(files, names.items[i]);
    }
    for (int i = 0; i < templates.count; i++)
        names_add(files, path_join(TEMPLATES_FOLDER, templates.items[i]).text);
    names_free(&names);
    names_free(&templates);
    return status;
}

/* Of a folder, only the files with names that an export could have. */
static json_t *inventory_of(const char *target) {
    if (is_archive(target))
        return export_writer_inventory(target);
    json_t *present = json_object();
    Names names = {0};
    if (path_is_folder(target))
        (void)list_files(target, &names); /* what is not listed is not deleted */
    for (int i = 0; i < names.count; i++)
        if (is_exported_name(names.items[i]))
            inventory_add(present, target, names.items[i]);
    names_free(&names);
    return present;
}

/* Whether they have a file in common, and `present` has no other weights. */
static bool stems_from(const json_t *present, const json_t *files) {
    bool any = json_object_size(files) == 0;
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)present, name, value) {
        if (is_weights(name) && !inventory_agrees(present, files, name))
            return false;
        any |= inventory_agrees(present, files, name);
    }
    return files && any;
}

static bool has_weights_of(const json_t *present, const json_t *files) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)files, name, value) {
        if (is_weights(name) && !json_object_get(present, name))
            return false;
    }
    return stems_from(present, files);
}

/* The latest entry of `made` that is at the target; NULL for none. */
static const json_t *find_made(const json_t *present, const json_t *made) {
    for (size_t i = json_array_size(made); i-- > 0;)
        if (stems_from(present, json_object_get(json_array_get(made, i), STAMP_FILES)))
            return json_array_get(made, i);
    return NULL;
}

static bool holds_our_model(const char *folder) {
    char *text = NULL;
    int64_t bytes;
    bool ours =
        file_load(path_join(folder, CONFIG_NAME).text, MAX_CONFIG_BYTES, &text, &bytes) == OK &&
        export_config_is_ours(text);
    free(text);
    return ours;
}

static bool holds_our_adapter(const char *folder) {
    File file = {0};
    char start[SAFETENSORS_SIGNED_BYTES];
    bool ours = file_open(path_join(folder, ADAPTER_WEIGHTS_NAME).text, &file) == OK &&
                file_read(&file, 0, start, sizeof start) == OK && safetensors_is_signed(start);
    file_close(&file);
    return ours;
}

static bool is_our_archive(const char *path) {
    char *text = NEW(char, MAX_CONFIG_BYTES);
    bool ours = export_writer_peek(path, CONFIG_NAME, text, MAX_CONFIG_BYTES)
                    ? export_config_is_ours(text)
                    : export_writer_peek(path, ADAPTER_WEIGHTS_NAME, text, MAX_CONFIG_BYTES) &&
                          safetensors_is_signed(text);
    free(text);
    return ours;
}

static Status check_folder(const char *folder) {
    Names names = {0};
    Status status = list_files(folder, &names);
    bool adapter = holds_our_adapter(folder), exported = adapter || holds_our_model(folder);
    for (int i = 0; i < names.count && status == OK; i++) {
        const char *name = names.items[i];
        bool of_adapter =
            strcmp(name, ADAPTER_CONFIG_NAME) == 0 || strcmp(name, ADAPTER_WEIGHTS_NAME) == 0;
        if (!exported || !is_exported_name(name) ||
            (of_adapter != adapter && !tokenizer_file_is_known(name)))
            status = fail(ERROR_INPUT,
                          "%s holds %s, which export did not write; give a new or empty folder",
                          folder, name);
    }
    names_free(&names);
    return status;
}

Status export_target_check(const char *target, const json_t *made) {
    if (!path_exists(target))
        return place_check(target, !is_archive(target));
    if (is_archive(target) && !is_our_archive(target))
        return fail(ERROR_INPUT, "%s exists, and export did not write it; give a new name", target);
    if (!is_archive(target) && !path_is_folder(target))
        return fail(ERROR_INPUT, "%s is a file; give a folder, or a name that ends in .tar.gz",
                    target);
    Failure foreign = {0};
    if (!is_archive(target) && draft_check_whole(target) == OK)
        failure_keep(&foreign, check_folder(target));
    if (foreign.status != OK) {
        json_t *present = json_array_size(made) ? inventory_of(target) : NULL;
        bool own = find_made(present, made);
        json_decref(present);
        if (!own)
            return failure_raise(&foreign);
    }
    /* A run's own export may have been made read-only, and may need no change. */
    return json_array_size(made) ? OK : place_check(target, !is_archive(target));
}

bool export_target_holds(const char *target, const json_t *files) {
    json_t *present = inventory_of(target), *value;
    bool holds = has_weights_of(present, files);
    const char *name;
    json_object_foreach((json_t *)files, name, value) {
        holds &= json_object_get(present, name) != NULL;
    }
    json_decref(present);
    return holds;
}

bool export_target_is_settled(const char *target) {
    return !draft_exists(target, DRAFT_SUFFIX) &&
           (is_archive(target) ? path_exists(target)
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
        if (is_config(name) == configs && goes(change, name))
            draft_retire(draft, name, deleted ? FATE_DELETE : FATE_SET_ASIDE);
        else if (configs && is_config(name) && stays(change, name))
            draft_retire(draft, name, FATE_WITHHOLD);
    }
}

static void plan_installing(const Replacement *change, bool configs, Draft *draft) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)change->fresh, name, value) {
        if (is_config(name) == configs && (configs || !stays(change, name)))
            draft_install(draft, name);
    }
}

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
    return path_commit(archive.text, target);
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
    } else if (stems_from(change->present, stamped)) {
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
    json_t *present = inventory_of(target), *stamp = stamp_read(target);
    Replacement change = {present, writer->files,
                          .same_weights = has_weights_of(present, writer->files)};
    find_earlier(model, claim, stamp, &change);
    bool changes = changes_anything(&change);
    Status status = !changes ? OK
                    : is_archive(target)
                        ? replace_archive(&change, export_writer_suffix(target), writer)
                        : replace_folder(&change, &writer->draft);
    if (status == OK && (changes || claim || !json_present(stamp, "checkpoints")))
        stamp_write(target, new_stamp(model, claim, writer->files));
    json_decref(present);
    json_decref(stamp);
    return status;
}

static Status empty_folder(const char *target, const json_t *files) {
    Names names = {0};
    Draft draft;
    json_t *present = json_object();
    Status status = draft_open(target, DRAFT_SUFFIX, "process", &draft);
    if (status == OK)
        status = list_files(target, &names);
    for (int i = 0; i < names.count; i++)
        if (is_exported_name(names.items[i]))
            json_object_set(present, names.items[i], json_null());
    if (status == OK)
        status =
            replace_folder(&(Replacement){present, .earlier = files ? files : present}, &draft);
    json_decref(present);
    names_free(&names);
    draft_close(&draft, false);
    return status;
}

/* The stamp spares a roll-back the reading of every abandoned export. */
static bool is_export_of(const char *target, const json_t *files) {
    if (!files)
        return is_archive(target) ? is_our_archive(target)
                                  : holds_our_model(target) || holds_our_adapter(target);
    json_t *stamp = stamp_read(target);
    bool stamped = json_equal(json_object_get(stamp, STAMP_FILES), files);
    json_t *present = stamped ? NULL : inventory_of(target);
    bool same = stamped || stems_from(present, files);
    json_decref(stamp);
    json_decref(present);
    return same;
}

Status export_target_set_aside(const char *target, const json_t *files, bool keep_folder) {
    if (draft_exists(target, DRAFT_SUFFIX))
        TRY(draft_settle(target, DRAFT_SUFFIX));
    if (!path_exists(target) || !is_export_of(target, files))
        return OK;
    return !is_archive(target) && (keep_folder || !place_has_room_beside(target))
               ? empty_folder(target, files)
               : draft_set_aside(path_absolute(target).text, export_writer_suffix(target));
}
