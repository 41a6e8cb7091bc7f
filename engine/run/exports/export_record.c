#include "engine/run/exports/export_record.h"

#include "base/output/place.h"
#include "checkpoint/hf/export_contents.h"
#include "checkpoint/hf/export_target.h"

#define RECORD_NAME ".exports.json"

static Path key_of(const char *target) {
    json_t *text = json_bytes(path_absolute(target).text);
    Path key = path_format("%s", json_string_value(text));
    json_decref(text);
    return key;
}

/* Where a target is if it has moved along with the checkpoints, which were in `then`. */
static Path follow_move(const char *key, Path then, Path now) {
    while (!path_is_root(then.text) && !path_is_root(now.text)) {
        size_t length = strlen(then.text);
        if (strncmp(key, then.text, length) == 0 && key[length] == '/')
            return path_format("%s%s", now.text, key + length);
        then = path_parent(then.text);
        now = path_parent(now.text);
    }
    return path_format("%s", key);
}

Status export_record_read(const char *checkpoints, json_t **record) {
    json_t *file = NULL, *entries;
    const char *key, *then = "";
    *record = NULL;
    if (json_read(path_join(checkpoints, RECORD_NAME).text, &file) == ERROR_SYSTEM &&
        path_is_url(checkpoints))
        return ERROR_SYSTEM;
    *record = json_object();
    (void)json_optional_string(file, "folder", &then);
    Path now = key_of(checkpoints);
    /* A copy of a run owns only the exports that were copied with it. */
    bool is_copy = *then && !path_is_url(then) && !path_is_same(then, now.text) &&
                   path_exists(path_join(export_record_target(then).text, RECORD_NAME).text);
    json_object_foreach(json_object_get(file, "targets"), key, entries) {
        Path moved = follow_move(key, path_format("%s", then), now);
        bool has_moved = strcmp(moved.text, key) != 0 &&
                         (is_copy || !path_exists(export_record_target(key).text)) &&
                         path_exists(export_record_target(moved.text).text);
        if (has_moved || !is_copy)
            json_object_set(*record, has_moved ? moved.text : key, entries);
    }
    json_decref(file);
    return OK;
}

Path export_record_target(const char *key) {
    json_t *text = json_string(key);
    Path target = path_format("%s", json_bytes_value(text));
    json_decref(text);
    /* The slash keeps a folder from being taken for an archive. */
    return path_is_folder(target.text) && *export_writer_suffix(target.text)
               ? path_join(target.text, "")
               : target;
}

json_t *export_record_get(const json_t *record, const char *target) {
    return json_object_get(record, key_of(target).text);
}

Status export_record_put(const char *checkpoints, const char *target, json_t *entries) {
    json_t *record;
    Status status = export_record_read(checkpoints, &record);
    if (json_array_size(entries) > 0)
        json_object_set(record, key_of(target).text, entries);
    else
        json_object_del(record, key_of(target).text);
    json_decref(entries);
    TRY(status);
    return json_save(
        path_join(checkpoints, RECORD_NAME).text,
        json_pack("{s:s, s:o}", "folder", key_of(checkpoints).text, "targets", record));
}

Path export_record_rival(const char *checkpoints, const char *target) {
    Path owner = export_target_owner(target);
    if (!owner.text[0] || path_is_same(owner.text, checkpoints))
        return (Path){""};
    json_t *record;
    bool claims =
        export_record_read(owner.text, &record) != OK || export_record_get(record, target);
    json_decref(record);
    return claims ? owner : (Path){""};
}

static Status check_target(const char *checkpoints, const char *target, const json_t *made) {
    if (path_is_url(target) && !made) /* its stamp and its draft may be out of the keys' reach */
        TRY(place_check(target, !export_is_archive(target)));
    Path rival = export_record_rival(checkpoints, target);
    if (rival.text[0])
        return fail(ERROR_INPUT,
                    "%s is the export of another run, whose checkpoints are in %s; give another "
                    "name, or move it away",
                    target, rival.text);
    return export_target_check(target, made);
}

Status export_record_check(const char *checkpoints, const char *target) {
    json_t *record;
    TRY(export_record_read(checkpoints, &record));
    Status status = check_target(checkpoints, target, export_record_get(record, target));
    json_decref(record);
    return status;
}
