#include "engine/run/files/owner.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "checkpoint/sharded/catalog.h"
#include "checkpoint/sharded/manifest.h"
#include "engine/telemetry/lines.h"

/* Leaves it NULL if there is none that is valid. */
static Status newest_manifest(const char *checkpoints, json_t **manifest) {
    Catalog catalog;
    *manifest = NULL;
    Status status = catalog_list(checkpoints, &catalog);
    for (int i = 0; i < catalog.count && !*manifest && status != ERROR_SYSTEM; i++)
        status = manifest_read(catalog_path(checkpoints, catalog.steps[i]).text, manifest,
                               &(bool){false});
    free(catalog.steps);
    return status == ERROR_INPUT ? OK : status;
}

static bool has_our_status(const char *folder) {
    json_t *status;
    if (json_read(path_join(folder, STATUS_FILE).text, &status) != OK)
        return false;
    bool ours = json_is_string(json_object_get(status, "state")) &&
                json_is_integer(json_object_get(status, "step")) &&
                json_is_integer(json_object_get(status, "steps")) &&
                json_object_get(status, "reason");
    json_decref(status);
    return ours;
}

static bool is_run(const char *folder) {
    if (path_exists(path_join(folder, LINEAGE_FILE).text) || has_our_status(folder))
        return true;
    json_t *manifest;
    (void)newest_manifest(catalog_inside(folder).text, &manifest);
    bool any = manifest;
    json_decref(manifest);
    return any;
}

static bool has_content(const char *folder, const char *name) {
    struct stat info;
    return stat(path_join(folder, name).text, &info) == 0 && S_ISREG(info.st_mode) &&
           info.st_size > 0;
}

/* The first thing that a run would replace or move; empty for none. */
static Path first_in_the_way(const char *out) {
    static const char *const names[] = {CONFIG_FILE, METRICS_FILE, STATUS_FILE,
                                        SAVE_FILE,   STOP_FILE,    LOCK_FILE};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (has_content(out, names[i]))
            return path_format("%s", names[i]);
    Path checkpoints = path_join(out, CHECKPOINTS_FOLDER), found = {""};
    Names entries;
    (void)folder_list(checkpoints.text, &entries);
    for (int i = 0; i < entries.count && !found.text[0]; i++)
        if (fnmatch("step-????????", entries.items[i], 0) == 0 &&
            !is_checkpoint(path_join(checkpoints.text, entries.items[i]).text))
            found = path_join(CHECKPOINTS_FOLDER, entries.items[i]);
    names_free(&entries);
    return found;
}

Status owner_check_run(const char *out) {
    Path name = first_in_the_way(out);
    if (!name.text[0] || is_run(out))
        return OK;
    return fail(ERROR_INPUT,
                "--out %s is not a run's folder, and a run would replace its %s; give another, "
                "such as %s",
                out, name.text, path_join(out, "run").text);
}

static bool uses(const char *run, const char *checkpoints) {
    return path_is_same(catalog_inside(run).text, checkpoints);
}

static Status refuse(const char *checkpoints, const char *owner) {
    return fail(ERROR_INPUT,
                "%s holds the checkpoints of the run %s; give this run another --checkpoint-dir, "
                "or carry that one on with --out %s",
                checkpoints, owner, shell_quoted(owner).text);
}

/* Earlier versions saved only --out as it was given. NULL if it is not known. */
static const char *writer_of(const json_t *manifest) {
    const json_t *recorded = json_present(manifest, OWNER_KEY);
    return json_bytes_value(
        recorded ? recorded : json_object_get(json_object_get(manifest, "settings"), "out"));
}

bool owner_is_original(const json_t *manifest, const char *checkpoints) {
    const char *owner = writer_of(manifest);
    return owner && !path_is_url(checkpoints) && !uses(owner, checkpoints) && has_our_status(owner);
}

static Status check_writer(const json_t *manifest, const char *out, const char *checkpoints,
                           bool as_it_was) {
    const json_t *given = json_object_get(json_object_get(manifest, "settings"), "out");
    bool is_same_command = json_is_string(given) && strcmp(json_bytes_value(given), out) == 0;
    const char *owner = writer_of(manifest);
    if (!owner || path_is_same(owner, out))
        return OK;
    /* A bucket's run follows its command from host to host, and the lock keeps two jobs apart. */
    if (is_same_command && path_is_url(checkpoints))
        return OK;
    if (uses(owner, checkpoints))
        return refuse(checkpoints, owner);
    bool has_moved = uses(out, checkpoints);
    return has_moved || is_same_command || as_it_was ? OK : refuse(checkpoints, owner);
}

/* Its records would be replaced, and the run would start afresh beside its checkpoints. */
static Status refuse_uploaded_run(const char *url) {
    json_t *manifest;
    TRY(newest_manifest(catalog_inside(url).text, &manifest));
    bool any = manifest;
    json_decref(manifest);
    return any ? fail(ERROR_INPUT,
                      "%s is a copy of a run's folder; to carry that on, give --checkpoint-dir %s",
                      url, shell_quoted(catalog_inside(url).text).text)
               : OK;
}

Status owner_check_checkpoints(const char *out, const char *checkpoints, bool as_it_was) {
    if (path_is_url(checkpoints))
        TRY(refuse_uploaded_run(checkpoints));
    Path around = path_parent(path_absolute(checkpoints).text);
    if (!path_is_url(around.text) && !path_is_same(around.text, out) &&
        uses(around.text, checkpoints) && has_our_status(around.text))
        return refuse(checkpoints, around.text);
    if (path_is_same(around.text, out) && uses(out, checkpoints))
        return OK;
    json_t *manifest;
    TRY(newest_manifest(checkpoints, &manifest));
    Status status = check_writer(manifest, out, checkpoints, as_it_was);
    json_decref(manifest);
    return status;
}
