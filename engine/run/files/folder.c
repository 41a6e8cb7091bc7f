#include "engine/run/files/folder.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/numbers.h"
#include "checkpoint/sharded/catalog.h"
#include "engine/run/files/config_yaml.h"
#include "engine/run/files/lineage.h"

static Path own_checkpoints(const RunFolder *folder) {
    return path_join(folder->path.text, CHECKPOINTS_FOLDER);
}

static bool is_elsewhere(const RunFolder *folder) {
    return strcmp(folder->checkpoints.text, own_checkpoints(folder).text) != 0;
}

static Status locate(const char *path, const char *checkpoint_dir, RunFolder *folder) {
    *folder = (RunFolder){.path = path_format("%s", path)};
    Path own = folder->checkpoints = own_checkpoints(folder), target;
    if (path_exists(path) && !path_is_folder(path))
        return fail(ERROR_INPUT, "--out %s is a file, not a folder", path);
    if (is_checkpoint(path))
        return fail(ERROR_INPUT, "--out %s is a checkpoint; give the run's folder", path);
    ssize_t length = readlink(own.text, target.text, PATH_MAX);
    bool in_bucket = path_is_url(catalog_inside(path).text);
    if (length > 0 && !in_bucket && !path_exists(own.text))
        return fail(
            ERROR_INPUT,
            "%s links to %.*s, which is not there; mount it, or remove the link to start afresh",
            own.text, (int)length, target.text);
    Path present = path_absolute(catalog_inside(path).text);
    if (length > 0)
        folder->checkpoints = present;
    if (!checkpoint_dir)
        return OK;
    Path wanted = path_absolute(checkpoint_dir);
    if (strcmp(wanted.text, present.text) == 0)
        return OK;
    if (in_bucket || path_exists(own.text))
        return fail(ERROR_INPUT,
                    "this run keeps its checkpoints in %s; move them to %s and remove %s, or drop "
                    "--checkpoint-dir",
                    present.text, wanted.text, own.text);
    folder->checkpoints = wanted;
    return OK;
}

Status run_folder_locate(const char *path, const char *checkpoint_dir, bool as_it_was,
                         RunFolder *folder) {
    TRY(locate(path, checkpoint_dir, folder));
    TRY(owner_check_run(path));
    return owner_check_checkpoints(path, folder->checkpoints.text, as_it_was);
}

static bool has_second_lock(const RunFolder *folder) {
    return is_elsewhere(folder) && !path_is_url(folder->checkpoints.text) &&
           !path_is_same(folder->path.text, folder->checkpoints.text);
}

Status run_folder_lock(RunFolder *folder, double patience) {
    TRY(lock_take(&folder->locks[0], folder->path.text, patience));
    const char *checkpoints = folder->checkpoints.text;
    if (path_is_url(checkpoints))
        return lease_take(path_join(checkpoints, LOCK_FILE).text, checkpoints, &folder->lease);
    return has_second_lock(folder) ? lock_take(&folder->locks[1], checkpoints, patience) : OK;
}

Status run_folder_claim(RunFolder *folder) {
    TRY(folder_create(folder->path.text));
    TRY(lock_create(&folder->locks[0], folder->path.text));
    if (!is_elsewhere(folder))
        return OK;
    TRY(folder_create(folder->checkpoints.text));
    if (has_second_lock(folder))
        TRY(lock_create(&folder->locks[1], folder->checkpoints.text));
    Path own = own_checkpoints(folder);
    if (!path_is_url(catalog_inside(folder->path.text).text) && !path_exists(own.text) &&
        symlink(folder->checkpoints.text, own.text) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot link %s to %s", own.text, folder->checkpoints.text);
    return OK;
}

Status run_folder_check(const RunFolder *folder) {
    TRY(lock_check(&folder->locks[0]));
    return folder->lease ? lease_check(folder->lease) : lock_check(&folder->locks[1]);
}

Status run_folder_confirm(const RunFolder *folder) {
    TRY(run_folder_check(folder));
    return folder->lease ? lease_confirm(folder->lease) : OK;
}

void run_folder_close(RunFolder *folder) {
    lease_release(folder->lease);
    folder->lease = NULL;
    for (int i = 0; i < COUNT_OF(folder->locks); i++)
        lock_release(&folder->locks[i]);
}

Path run_folder_aside(const RunFolder *folder, const char *name) {
    Path aside = path_join(folder->path.text, SET_ASIDE_FOLDER), path;
    int stem = (int)strcspn(name, "."), number = 0;
    do
        path = path_format("%s/%.*s-%d%s", aside.text, stem, name, ++number, name + stem);
    while (access(path.text, F_OK) == 0);
    return path;
}

static Status set_aside(const RunFolder *folder, const char *name) {
    Path path = path_join(folder->path.text, name), aside = run_folder_aside(folder, name);
    TRY(folder_create(path_parent(aside.text).text));
    TRY(path_commit(path.text, aside.text));
    log_info("set %s aside as %s", name, aside.text);
    return OK;
}

/* A copy, so that the folder is never without the file. */
static Status replace_config(const RunFolder *folder, const char *text) {
    Path path = path_join(folder->path.text, CONFIG_FILE);
    File old;
    if (!path_exists(path.text))
        return file_replace(path.text, text);
    TRY(file_open(path.text, &old));
    char *before = NULL;
    int64_t bytes = (int64_t)strlen(text);
    bool same = file_load(path.text, bytes, &before, &bytes) == OK && strcmp(before, text) == 0;
    free(before);
    Status status = same ? OK : file_copy(&old, 0, run_folder_aside(folder, CONFIG_FILE).text);
    file_close(&old);
    return status != OK || same ? status : file_replace(path.text, text);
}

Status run_folder_write_config(const RunFolder *folder, json_t *settings) {
    char *text = config_yaml_text(settings);
    Status status = replace_config(folder, text);
    free(text);
    return status;
}

Status run_folder_set_lineage(const RunFolder *folder, uint64_t run_id, json_t *lineage) {
    return json_save(path_join(folder->path.text, LINEAGE_FILE).text,
                     json_pack("{s:o, s:O}", "run_id", json_hex(run_id), LINEAGE_KEY, lineage));
}

int64_t run_folder_shared_step(const RunFolder *folder, uint64_t run_id, const json_t *lineage,
                               int64_t step) {
    json_t *record;
    if (json_read(path_join(folder->path.text, LINEAGE_FILE).text, &record) != OK)
        return -1;
    uint64_t id = 0;
    int64_t shared = json_need_hex(record, "run_id", &id) == OK && id == run_id
                         ? lineage_shared_step(json_object_get(record, LINEAGE_KEY), lineage, step)
                         : -1;
    json_decref(record);
    return shared;
}

void run_folder_set_status(const RunFolder *folder, const char *state, int64_t step, int64_t steps,
                           const char *reason) {
    if (run_folder_check(folder) != OK)
        return;
    json_t *status =
        json_pack("{s:s, s:I, s:I, s:o}", "state", state, "step", (json_int_t)step, "steps",
                  (json_int_t)steps, "reason", reason ? json_text(reason) : json_null());
    if (json_save(path_join(folder->path.text, STATUS_FILE).text, status) != OK)
        log_warning("%s", error_message());
}

bool run_folder_is_finished(const RunFolder *folder, int64_t step) {
    json_t *status;
    if (json_read(path_join(folder->path.text, STATUS_FILE).text, &status) != OK)
        return false;
    const char *state = json_string_value(json_object_get(status, "state"));
    bool finished = state && strcmp(state, "finished") == 0 &&
                    json_integer_value(json_object_get(status, "step")) == step;
    json_decref(status);
    return finished;
}

/* -1 if there is no such file. */
static int64_t request_bytes(const RunFolder *folder, const char *name) {
    struct stat info;
    return stat(path_join(folder->path.text, name).text, &info) == 0 && S_ISREG(info.st_mode)
               ? info.st_size
               : -1;
}

bool run_folder_has_request(const RunFolder *folder, const char *name) {
    return request_bytes(folder, name) >= 0;
}

bool run_folder_take_request(const RunFolder *folder, const char *name) {
    int64_t bytes = request_bytes(folder, name);
    return bytes > 0 ? set_aside(folder, name) == OK
                     : bytes == 0 && unlink(path_join(folder->path.text, name).text) == 0;
}
