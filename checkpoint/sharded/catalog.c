#include "checkpoint/sharded/catalog.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/sharded/manifest.h"
#include "data/tokenizer/files.h"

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

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_EXTMATCH) == 0;
}

Status catalog_tidy(const char *folder) {
    Names names;
    Status status = folder_list(folder, &names);
    for (int i = 0; i < names.count && status == OK; i++) {
        const char *name = names.items[i];
        if (matches(".step-*([0-9]).@(partial|deleting)", name) ||
            matches(REHEARSAL_PREFIX "+([0-9a-f])?(.writing)", name))
            status = path_remove(path_join(folder, name).text);
    }
    names_free(&names);
    return status;
}

/* A link that leads nowhere is there too. */
static bool is_there(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0;
}

Status catalog_set_one_aside(const char *folder, int64_t step) {
    Path path = catalog_path(folder, step), name = path_name(path.text);
    Path aside = path_join(folder, SET_ASIDE_FOLDER), target = path_join(aside.text, name.text);
    if (!is_there(path.text))
        return OK;
    TRY(folder_create(aside.text));
    for (int copy = 2; is_there(target.text); copy++)
        target = path_format("%s/%s.%d", aside.text, name.text, copy);
    TRY(path_commit(path.text, target.text));
    log_info("set %s aside as %s", name.text, target.text);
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
            status = catalog_set_one_aside(folder, found);
    }
    names_free(&names);
    return status;
}

/* NFS gives such names to files that were deleted while they were open. */
static bool is_saved_name(const char *name) {
    return matches("@(" MANIFEST_NAME "|." MANIFEST_NAME ".partial|shard-+([0-9]).zst|.nfs*)",
                   name);
}

static bool is_listed(const json_t *files, const char *name) {
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *listed = json_string_value(json_object_get(json_array_get(files, i), "name"));
        if (listed && strcmp(path_join(TOKENIZER_FOLDER, listed).text, name) == 0)
            return true;
    }
    return false;
}

/* `within` is a folder of the checkpoint, or "". `stranger` stays as it is if there is none. */
static Status find_stranger(const char *checkpoint, const char *within, const json_t *tokenizer,
                            Path *stranger) {
    Names names;
    Status status = folder_list(path_join(checkpoint, within).text, &names);
    for (int i = 0; i < names.count && status == OK && !stranger->text[0]; i++) {
        Path name = path_format("%s%s", within, names.items[i]);
        if (is_saved_name(name.text) || is_listed(tokenizer, name.text))
            continue;
        if (matches(TOKENIZER_FOLDER "?(/*)", name.text) &&
            path_is_folder(path_join(checkpoint, name.text).text))
            status = find_stranger(checkpoint, path_join(name.text, "").text, tokenizer, stranger);
        else
            *stranger = name;
    }
    names_free(&names);
    return status;
}

static Status is_all_ours(const char *checkpoint, bool *ours) {
    json_t *manifest;
    Path stranger = {""};
    TRY(manifest_read(checkpoint, &manifest, &(bool){false}));
    Status status = find_stranger(
        checkpoint, "", json_object_get(json_object_get(manifest, TOKENIZER_FOLDER), "files"),
        &stranger);
    json_decref(manifest);
    *ours = !stranger.text[0];
    if (!*ours)
        log_warning("%s is kept, because Tessera did not write its %s", checkpoint, stranger.text);
    return status;
}

Status catalog_delete(const char *folder, int64_t step, bool *being_read) {
    Path path = catalog_path(folder, step),
         hidden = path_format("%s/." STEP_NAME ".deleting", folder, (long long)step);
    struct stat info;
    bool ours = false;
    *being_read = false;
    TRY(path_remove(hidden.text));
    /* The user has deleted it, or has moved it and left a link. */
    if (lstat(path.text, &info) != 0 ? errno == ENOENT : S_ISLNK(info.st_mode))
        return OK;
    TRY(is_all_ours(path.text, &ours));
    if (!ours)
        return OK;
    /* NFS grants an exclusive lock only on a file that is open for writing. */
    int pin = open(path_join(path.text, MANIFEST_NAME).text, O_RDWR | O_CLOEXEC);
    if (pin < 0)
        return fail_errno(ERROR_SYSTEM, "cannot lock %s", path.text);
    *being_read = file_lock(pin, true) == LOCK_BUSY;
    Status status = *being_read ? OK : path_commit(path.text, hidden.text);
    close(pin);
    return status == OK ? path_remove(hidden.text) : status;
}

Status catalog_mark_best(const char *folder, int64_t step) {
    Path link = path_join(folder, BEST_LINK), partial = path_join(folder, "." BEST_LINK);
    Path checkpoint = catalog_path(folder, step), name = path_name(checkpoint.text), now = {""};
    bool is_ours =
        readlink(link.text, now.text, PATH_MAX) > 0 && matches("step-+([0-9])", now.text);
    if (is_ours && !path_exists(link.text))
        unlink(link.text);
    if (!path_exists(checkpoint.text) || strcmp(now.text, name.text) == 0)
        return OK;
    if (!is_ours && is_there(link.text))
        return fail(ERROR_INPUT, "Tessera did not make %s, so it stays; the best is %s", link.text,
                    name.text);
    unlink(partial.text);
    if (symlink(name.text, partial.text) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot link %s", link.text);
    return path_commit(partial.text, link.text);
}
