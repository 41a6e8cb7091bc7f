#include "engine/run/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/sharded/catalog.h"
#include "engine/run/config_yaml.h"

/* A job that was just killed may take this long to be gone. */
static const double LOCK_SECONDS = 1.5;

static Path own_checkpoints(const RunFolder *folder) {
    return path_join(folder->path.text, CHECKPOINTS_FOLDER);
}

static bool is_elsewhere(const RunFolder *folder) {
    return strcmp(folder->checkpoints.text, own_checkpoints(folder).text) != 0;
}

Status run_folder_locate(const char *path, const char *checkpoint_dir, RunFolder *folder) {
    *folder = (RunFolder){.path = path_format("%s", path), .locks = {-1, -1}};
    Path own = folder->checkpoints = own_checkpoints(folder), target;
    if (path_exists(path) && !path_is_folder(path))
        return fail(ERROR_INPUT, "--out %s is a file, not a folder", path);
    if (is_checkpoint(path))
        return fail(ERROR_INPUT, "--out %s is a checkpoint; give the run's folder", path);
    ssize_t length = readlink(own.text, target.text, PATH_MAX);
    if (length > 0 && !path_exists(own.text))
        return fail(
            ERROR_INPUT,
            "%s links to %.*s, which is not there; mount it, or remove the link to start afresh",
            own.text, (int)length, target.text);
    if (length > 0)
        folder->checkpoints = path_absolute(own.text);
    if (!checkpoint_dir)
        return OK;
    Path wanted = path_absolute(checkpoint_dir), present = path_absolute(own.text);
    if (strcmp(wanted.text, present.text) == 0)
        return OK;
    if (path_exists(own.text))
        return fail(ERROR_INPUT,
                    "this run keeps its checkpoints in %s; move them to %s and remove %s, or drop "
                    "--checkpoint-dir",
                    present.text, wanted.text, own.text);
    folder->checkpoints = wanted;
    return OK;
}

static Status take_lock(const char *folder, bool create, int *lock) {
    if (*lock >= 0)
        return OK;
    Path path = path_join(folder, ".lock");
    *lock = open(path.text, O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0666);
    if (*lock < 0)
        return !create && errno == ENOENT ? OK
                                          : fail_errno(ERROR_INPUT, "cannot open %s", path.text);
    LockResult result;
    for (double deadline = clock_now() + LOCK_SECONDS;
         (result = file_lock(*lock, true)) == LOCK_BUSY; clock_sleep(0.02))
        if (clock_now() > deadline)
            return fail(ERROR_INPUT,
                        "another job is running in %s; stop it first, or give another folder",
                        folder);
    if (result == LOCK_UNSUPPORTED)
        log_warning(
            "the file system of %s has no locks, so a second job there would not be noticed",
            folder);
    return OK;
}

static Status take_locks(RunFolder *folder, bool create) {
    TRY(take_lock(folder->path.text, create, &folder->locks[0]));
    bool same = strcmp(path_absolute(folder->path.text).text, folder->checkpoints.text) == 0;
    return is_elsewhere(folder) && !same
               ? take_lock(folder->checkpoints.text, create, &folder->locks[1])
               : OK;
}

Status run_folder_lock(RunFolder *folder) {
    return take_locks(folder, false);
}

Status run_folder_claim(RunFolder *folder) {
    TRY(folder_create(folder->path.text));
    if (is_elsewhere(folder))
        TRY(folder_create(folder->checkpoints.text));
    TRY(take_locks(folder, true));
    Path own = own_checkpoints(folder);
    if (is_elsewhere(folder) && !path_exists(own.text) &&
        symlink(folder->checkpoints.text, own.text) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot link %s to %s", own.text, folder->checkpoints.text);
    return OK;
}

void run_folder_close(RunFolder *folder) {
    for (int i = 0; i < 2 && folder->path.text[0]; i++)
        if (folder->locks[i] >= 0)
            close(folder->locks[i]);
}

Status run_folder_write_config(const RunFolder *folder, json_t *settings) {
    Path path = path_join(folder->path.text, "config.yaml");
    char *text = config_yaml_text(settings);
    Status status = file_replace(path.text, text);
    free(text);
    return status;
}

void run_folder_set_status(const RunFolder *folder, const char *state, int64_t step, int64_t steps,
                           const char *reason) {
    json_t *status =
        json_pack("{s:s, s:I, s:I, s:o}", "state", state, "step", (json_int_t)step, "steps",
                  (json_int_t)steps, "reason", reason ? json_text(reason) : json_null());
    if (json_save(path_join(folder->path.text, "status.json").text, status) != OK)
        log_warning("%s", error_message());
}

bool run_folder_is_finished(const RunFolder *folder, int64_t step) {
    json_t *status;
    if (json_read(path_join(folder->path.text, "status.json").text, &status) != OK)
        return false;
    const char *state = json_string_value(json_object_get(status, "state"));
    bool finished = state && strcmp(state, "finished") == 0 &&
                    json_integer_value(json_object_get(status, "step")) == step;
    json_decref(status);
    return finished;
}

bool run_folder_take_request(const RunFolder *folder, const char *name) {
    return unlink(path_join(folder->path.text, name).text) == 0;
}
