#include "checkpoint/sharded/catalog.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/sharded/manifest.h"

Path catalog_path(const char *folder, int64_t step) {
    return path_join(folder, path_format(STEP_NAME, (long long)step).text);
}

Path catalog_partial_path(const char *folder, int64_t step) {
    return path_format("%s/." STEP_NAME ".partial", folder, (long long)step);
}

bool is_checkpoint(const char *path) {
    return path_exists(path_join(path, MANIFEST_NAME).text) ||
           path_exists(path_format("%s/" SHARD_NAME, path, 0).text);
}

Path catalog_of(const char *path) {
    Path inside = path_join(path, CHECKPOINTS_FOLDER);
    return path_is_folder(inside.text) ? inside : path_format("%s", path);
}

static int newest_first(const void *a, const void *b) {
    return (*(const int64_t *)a < *(const int64_t *)b) -
           (*(const int64_t *)a > *(const int64_t *)b);
}

Status catalog_list(const char *folder, Catalog *catalog) {
    *catalog = (Catalog){0};
    if (!path_exists(folder))
        return OK;
    Names names;
    TRY(folder_list(folder, &names));
    for (int i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        long long step = strncmp(name, "step-", 5) == 0 ? strtoll(name + 5, NULL, 10) : -1;
        if (step >= 0 && strcmp(name, path_format(STEP_NAME, step).text) == 0 &&
            is_checkpoint(path_join(folder, name).text))
            APPEND(catalog->steps, catalog->count) = step;
    }
    names_free(&names);
    if (catalog->steps)
        qsort(catalog->steps, (size_t)catalog->count, sizeof *catalog->steps, newest_first);
    return OK;
}

Status catalog_tidy(const char *folder) {
    Names names;
    Status status = folder_list(folder, &names);
    for (int i = 0; i < names.count && status == OK; i++) {
        const char *name = names.items[i];
        if (strncmp(name, ".step-", 6) == 0 &&
            (path_has_suffix(name, ".partial") || path_has_suffix(name, ".deleting")))
            status = path_remove(path_join(folder, name).text);
    }
    names_free(&names);
    return status;
}

static Status set_one_aside(const char *folder, const char *name) {
    Path aside = path_join(folder, SET_ASIDE_FOLDER), target = path_join(aside.text, name);
    TRY(folder_create(aside.text));
    for (int copy = 2; path_is_folder(target.text); copy++)
        target = path_format("%s/%s.%d", aside.text, name, copy);
    TRY(path_commit(path_join(folder, name).text, target.text));
    log_info("set %s aside as %s", name, target.text);
    return folder_sync(folder);
}

/* By name alone: whatever has a later step's name would be in the way of that step's commit. */
Status catalog_set_aside(const char *folder, int64_t step) {
    Names names;
    Status status = folder_list(folder, &names);
    for (int i = 0; i < names.count && status == OK; i++) {
        const char *name = names.items[i];
        long long found = strncmp(name, "step-", 5) == 0 ? strtoll(name + 5, NULL, 10) : -1;
        if (found > step && strcmp(name, path_format(STEP_NAME, found).text) == 0)
            status = set_one_aside(folder, name);
    }
    names_free(&names);
    return status;
}

static bool belongs_to(const char *path, int64_t step, uint64_t run_id) {
    json_t *manifest;
    if (manifest_read(path, &manifest, &(bool){false}) != OK)
        return false;
    uint64_t id = 0;
    bool same = json_need_hex(manifest, "run_id", &id) == OK && id == run_id &&
                json_integer_value(json_object_get(manifest, "step")) == step;
    json_decref(manifest);
    return same;
}

static Status delete_checkpoint(const char *folder, int64_t step) {
    Path path = catalog_path(folder, step),
         hidden = path_format("%s/." STEP_NAME ".deleting", folder, (long long)step);
    /* NFS grants an exclusive lock only on a file that is open for writing. */
    int pin = open(path_join(path.text, MANIFEST_NAME).text, O_RDWR | O_CLOEXEC);
    if (pin < 0)
        return fail_errno(ERROR_SYSTEM, "cannot lock %s", path.text);
    Status status = path_remove(hidden.text);
    if (status == OK && file_lock(pin, true) != LOCK_BUSY)
        status = path_commit(path.text, hidden.text);
    close(pin);
    return status == OK ? path_remove(hidden.text) : status;
}

static bool is_best(const char *folder, int64_t step) {
    Path target = {""};
    return readlink(path_join(folder, BEST_LINK).text, target.text, PATH_MAX) > 0 &&
           strcmp(target.text, path_name(catalog_path(folder, step).text).text) == 0;
}

Status catalog_mark_best(const char *folder, int64_t step) {
    Path link = path_join(folder, BEST_LINK), partial = path_join(folder, "." BEST_LINK);
    Path checkpoint = catalog_path(folder, step);
    if (!path_is_folder(link.text))
        unlink(link.text);
    if (!path_exists(checkpoint.text) || is_best(folder, step))
        return OK;
    unlink(partial.text);
    if (symlink(path_name(checkpoint.text).text, partial.text) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot link %s", link.text);
    return path_commit(partial.text, link.text);
}

Status catalog_retain(const char *folder, int64_t newest, const Retention *retention) {
    if (retention->newest_is_best)
        TRY(catalog_mark_best(folder, newest));
    if (retention->keep == 0)
        return OK;
    Catalog catalog;
    Status status = catalog_list(folder, &catalog);
    int64_t kept = 1;
    for (int i = 0; i < catalog.count && status == OK; i++) {
        int64_t step = catalog.steps[i];
        bool milestone = retention->keep_every > 0 && step % retention->keep_every == 0;
        if (step >= newest || (milestone && kept >= retention->keep) ||
            !belongs_to(catalog_path(folder, step).text, step, retention->run_id))
            continue;
        if (kept++ >= retention->keep && !is_best(folder, step))
            status = delete_checkpoint(folder, step);
    }
    free(catalog.steps);
    return status;
}
