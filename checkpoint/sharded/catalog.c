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
#include "bucket/store.h"
#include "checkpoint/sharded/bucket_steps.h"
#include "checkpoint/sharded/manifest.h"
#include "data/tokenizer/files.h"

Path catalog_path(const char *folder, int64_t step) {
    return path_join(folder, path_format(STEP_NAME, (long long)step).text);
}

Path catalog_partial_path(const char *folder, int64_t step) {
    return path_is_url(folder) ? catalog_path(folder, step)
                               : path_format("%s/." STEP_NAME ".partial", folder, (long long)step);
}

/* In either place, an earlier try at this step may have failed after its commit. */
Status catalog_begin(const char *folder, int64_t step, int ranks) {
    Path partial = catalog_partial_path(folder, step);
    if (!path_is_url(folder)) {
        TRY(path_remove(partial.text));
        return folder_create(partial.text);
    }
    TRY(bucket_steps_tidy(folder));
    TRY(catalog_set_one_aside(folder, step));
    return bucket_step_begin(partial.text, ranks);
}

Status catalog_commit(const char *folder, int64_t step) {
    Path partial = catalog_partial_path(folder, step);
    if (path_is_url(folder)) {
        (void)bucket_step_end(partial.text); /* or else the next save does */
        return OK;
    }
    TRY(catalog_set_one_aside(folder, step));
    return path_commit(partial.text, catalog_path(folder, step).text);
}

bool is_checkpoint(const char *path) {
    return path_exists(path_join(path, MANIFEST_NAME).text) ||
           (!path_is_url(path) && path_exists(path_format("%s/" SHARD_NAME, path, 0).text));
}

Path catalog_inside(const char *run) {
    Path own = path_join(run, CHECKPOINTS_FOLDER), target = {""};
    bool leads_to_bucket =
        readlink(own.text, target.text, PATH_MAX) > 0 && path_is_url(target.text);
    return leads_to_bucket ? target : own;
}

static Path through_link(const char *path) {
    for (const char *at = path; (at = strstr(at, CHECKPOINTS_FOLDER)); at++) {
        const char *rest = at + strlen(CHECKPOINTS_FOLDER);
        if ((at > path && at[-1] != '/') || (*rest && *rest != '/'))
            continue;
        Path inside = catalog_inside(path_format("%.*s.", (int)(at - path), path).text);
        if (path_is_url(inside.text))
            return path_format("%s%s", inside.text, rest);
    }
    return path_format("%s", path);
}

Status catalog_follow(const char *path, Path *followed) {
    Path place = path_is_url(path) ? path_format("%s", path) : through_link(path), step = {""};
    if (path_is_url(place.text) && strcmp(path_name(place.text).text, BEST_LINK) == 0)
        TRY(bucket_link_read(path_absolute(place.text).text, &step));
    *followed = *step.text ? path_join(path_parent(place.text).text, step.text) : place;
    return OK;
}

Path catalog_of(const char *path) {
    Path inside = catalog_inside(path);
    bool is_linked = path_is_url(inside.text) && !path_is_url(path);
    return is_linked || path_is_folder(inside.text) ? inside : path_format("%s", path);
}

static int newest_first(const void *a, const void *b) {
    return (*(const int64_t *)a < *(const int64_t *)b) -
           (*(const int64_t *)a > *(const int64_t *)b);
}

Status catalog_list(const char *folder, Catalog *catalog) {
    *catalog = (Catalog){0};
    if (!path_is_url(folder) && !path_exists(folder))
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
    return status == OK && path_is_url(folder) ? bucket_steps_tidy(folder) : status;
}

/* A link that leads nowhere is there too. */
static bool is_there(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0;
}

Status catalog_set_one_aside(const char *folder, int64_t step) {
    Path path = catalog_path(folder, step), name = path_name(path.text);
    Path aside = path_join(folder, SET_ASIDE_FOLDER), target = path_join(aside.text, name.text);
    if (path_is_url(folder))
        return bucket_step_set_aside(path.text, aside.text);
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
    return matches("@(" MANIFEST_NAME "|." MANIFEST_NAME ".partial|" CARRIED_NAME
                   "|shard-+([0-9]).zst|.nfs*)",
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

static Status delete_in_bucket(const char *url, bool *being_read) {
    Path manifest = path_join(url, MANIFEST_NAME);
    bool ours = false;
    if ((*being_read = bucket_is_being_read(manifest.text)) || !path_exists(manifest.text))
        return OK;
    TRY(is_all_ours(url, &ours));
    return ours ? bucket_step_delete(url) : OK;
}

Status catalog_delete(const char *folder, int64_t step, bool *being_read) {
    if (path_is_url(folder))
        return delete_in_bucket(catalog_path(folder, step).text, being_read);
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

static Status mark_best_in_bucket(const char *folder, int64_t step) {
    Path link = path_join(folder, BEST_LINK), name = path_name(catalog_path(folder, step).text),
         now;
    TRY(bucket_link_read(link.text, &now));
    if (step >= 0)
        return strcmp(now.text, name.text) == 0 ? OK : bucket_link_write(link.text, name.text);
    return *now.text && !is_checkpoint(path_join(folder, now.text).text)
               ? bucket_link_write(link.text, NULL)
               : OK;
}

Status catalog_mark_best(const char *folder, int64_t step) {
    if (path_is_url(folder))
        return mark_best_in_bucket(folder, step);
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
