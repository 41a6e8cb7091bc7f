#include "base/output/draft.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/output/place.h"

#define ASIDE_BESIDE "set-aside"
#define ASIDE_INSIDE ".set-aside"
/* These two are in the draft. */
#define PLAN_NAME ".plan"
#define DELETED_FOLDER ".deleted"
enum { MAX_COPIES = 1000000 };

static Path draft_inside(const char *target) {
    return path_is_url(target) ? place_beside(target, DRAFT_SUFFIX)
                               : path_join(target, DRAFT_SUFFIX);
}

bool draft_exists(const char *target, const char *suffix) {
    return path_exists(draft_inside(target).text) || path_exists(place_beside(target, suffix).text);
}

bool draft_ignores(const char *name) {
    return strcmp(name, DRAFT_SUFFIX) == 0 || strcmp(name, ASIDE_INSIDE) == 0 ||
           strcmp(name, "lost+found") == 0 || fnmatch(".*.tessera.*", name, 0) == 0;
}

/* A reader's keys may not reach beside the folder. Its config is absent meanwhile in any case. */
static bool has_plan(const char *folder) {
    Path plan = path_join(draft_inside(folder).text, PLAN_NAME);
    if (!path_is_url(folder))
        return path_exists(plan.text);
    File file;
    bool found = file_open(plan.text, &file) == OK;
    file_close(&file);
    return found;
}

Status draft_check_whole(const char *folder) {
    if (has_plan(folder))
        return fail(ERROR_INPUT,
                    "%s is only partly written; wait for the command that writes it, or run that "
                    "again",
                    folder);
    return OK;
}

static Path aside_folder(const char *target) {
    Path parent = path_parent(target), kin = path_format("%s-", path_name(parent.text).text);
    /* VOLUME/VOLUME-... belongs with a target that has no room beside it. */
    bool is_lodged = strncmp(path_name(target).text, kin.text, strlen(kin.text)) == 0 &&
                     !place_has_room_beside(parent.text);
    Path beside = path_join(parent.text, is_lodged ? ASIDE_INSIDE : ASIDE_BESIDE);
    bool usable = place_has_room_beside(target) && place_check(beside.text, true) == OK;
    return usable || !path_is_folder(target) ? beside : path_join(target, ASIDE_INSIDE);
}

/* A bucket that is out of reach has every name taken, and fails the move that follows. */
static Path free_aside_name(const char *target, const char *suffix) {
    Path folder = aside_folder(target), own = path_name(target), name = own;
    int stem = (int)(strlen(own.text) - strlen(suffix));
    for (int copy = 2; copy < MAX_COPIES && place_is_taken(path_join(folder.text, name.text).text);
         copy++)
        name = path_format("%.*s.%d%s", stem, own.text, copy, suffix);
    return name;
}

static Status move(const char *from, const char *to, const char *name) {
    Path place = path_join(to, name);
    TRY(folder_create(path_parent(place.text).text));
    return path_commit(path_join(from, name).text, place.text);
}

Status draft_set_aside(const char *target, const char *suffix) {
    Path folder = aside_folder(target),
         aside = path_join(folder.text, free_aside_name(target, suffix).text);
    TRY(folder_create(folder.text));
    TRY(path_commit(target, aside.text));
    log_info("set %s aside as %s", target, aside.text);
    return OK;
}

static bool has(const char *folder, const char *name) {
    return place_is_taken(path_join(folder, name).text);
}

/* An empty object may be all that a copy has left. */
static Status is_aside_already(const char *aside, const char *name, bool *found) {
    File file;
    Status status = file_open(path_join(aside, name).text, &file);
    *found = status == OK && file.bytes > 0;
    file_close(&file);
    return status == ERROR_INPUT ? OK : status;
}

/* The folder for them is as private as the target before it gets a file. A move in a bucket that
 * was cut short leaves the file in both places, which must not cost what is aside already. */
static Status set_file_aside(const Draft *draft, const char *aside, const char *name) {
    bool found = false;
    if (draft->lease)
        TRY(is_aside_already(aside, name, &found));
    if (found)
        return path_remove(path_join(draft->target.text, name).text);
    TRY(folder_create(aside));
    TRY(place_copy_access(draft->target.text, aside));
    return move(draft->target.text, aside, name);
}

static Status retire(const Draft *draft, const char *aside, const char *name, Fate fate) {
    const char *target = draft->target.text, *partial = draft->partial.text;
    if (fate == FATE_SET_ASIDE)
        return set_file_aside(draft, aside, name);
    if (fate == FATE_DELETE && draft->lease)
        return path_remove(path_join(target, name).text);
    return move(target, fate == FATE_DELETE ? path_join(partial, DELETED_FOLDER).text : partial,
                name);
}

static void remove_emptied_folders(const char *target, const char *name) {
    Path inner = path_format("%s", name);
    while (strchr(inner.text + 1, '/')) {
        inner = path_parent(inner.text);
        rmdir(path_join(target, inner.text).text);
    }
}

static bool is_half_moved(const Draft *draft, const char *name) {
    return draft->lease && files_are_equal(path_join(draft->partial.text, name).text,
                                           path_join(draft->target.text, name).text);
}

/* Any number of its moves may have been made already. */
static Status make_moves(const Draft *draft, const char *aside, json_t *retired,
                         json_t *installed) {
    const char *target = draft->target.text, *partial = draft->partial.text, *name;
    json_t *value;
    json_object_foreach(retired, name, value) {
        Fate fate = (Fate)json_integer_value(value);
        bool is_new =
            fate != FATE_WITHHOLD && json_object_get(installed, name) && !has(partial, name);
        if (has(target, name) && !is_new)
            TRY(retire(draft, aside, name, fate));
    }
    json_object_foreach(installed, name, value) {
        if (!has(partial, name))
            continue;
        if (has(target, name) && !is_half_moved(draft, name)) /* it has come since the plan */
            TRY(set_file_aside(draft, aside, name));
        TRY(move(partial, target, name));
    }
    json_object_foreach(retired, name, value) {
        remove_emptied_folders(target, name);
    }
    return folder_sync(target);
}

static bool stays_inside(json_t *names) {
    const char *name;
    json_t *value;
    json_object_foreach(names, name, value) {
        if (name[0] == '\0' || strstr(path_format("/%s", name).text, "/../"))
            return false;
    }
    return json_is_object(names);
}

static Status follow_plan(const Draft *draft) {
    Path path = path_join(draft->partial.text, PLAN_NAME);
    json_t *plan;
    TRY(json_read(path.text, &plan));
    json_t *retired = json_object_get(plan, "retire"),
           *installed = json_object_get(plan, "install");
    const char *name = json_bytes_value(json_object_get(plan, "aside"));
    Path aside = path_join(aside_folder(draft->target.text).text, name ? name : "");
    Status status = name && !strchr(name, '/') && stays_inside(retired) && stays_inside(installed)
                        ? make_moves(draft, aside.text, retired, installed)
                        : fail(ERROR_INPUT, "%s is damaged; remove it", path.text);
    json_decref(plan);
    TRY(status);
    if (path_exists(aside.text))
        log_info("set earlier files of %s aside in %s", draft->target.text, aside.text);
    TRY(path_remove(path.text));
    TRY(folder_sync(draft->partial.text));
    return draft_clear(draft);
}

static Status take(Draft *draft, const char *partial) {
    int lock = open(partial, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (lock < 0)
        return fail_errno(errno == EIO ? ERROR_SYSTEM : ERROR_INPUT,
                          "cannot use %s for the unfinished files", partial);
    if (file_lock(lock, true) == LOCK_BUSY) {
        close(lock);
        return fail(ERROR_INPUT, "another %s is writing %s; wait for it, or give another name",
                    draft->writer, draft->target.text);
    }
    draft->partial = path_format("%s", partial);
    draft->lock = lock;
    draft->locked = true;
    return OK;
}

void draft_make_private(const Draft *draft) {
    struct stat info;
    if (draft->locked && fstat(draft->lock, &info) == 0)
        fchmod(draft->lock, info.st_mode & (S_ISGID | S_IRWXU));
}

/* For a draft that was begun before its target was made. */
static bool move_inside(Draft *draft) {
    Path inside = draft_inside(draft->target.text);
    if (rename(draft->partial.text, inside.text) != 0)
        return false;
    draft->partial = inside;
    draft_make_private(draft);
    return true;
}

Status draft_open(const char *target, const char *suffix, const char *writer, Draft *draft) {
    *draft = (Draft){.target = path_absolute(target),
                     .writer = writer,
                     .retired = json_object(),
                     .installed = json_object()};
    Path beside = place_beside(target, suffix), inside = draft_inside(draft->target.text);
    if (path_is_url(target)) {
        draft->partial = inside;
        TRY(remote_store->lock(place_beside(target, ".tessera.lock").text, target, &draft->lease));
        return has(inside.text, PLAN_NAME) ? follow_plan(draft) : OK;
    }
    if (!path_is_folder(target) || access(target, W_OK) != 0) {
        TRY(folder_create(beside.text));
        return take(draft, beside.text);
    }
    if (path_exists(beside.text)) {
        TRY(take(draft, beside.text));
        if (move_inside(draft))
            return OK;
        (void)path_remove(beside.text);
        close(draft->lock);
        draft->locked = false;
    }
    /* A later chmod could clear the setgid bit, which gives the files the folder's group. */
    if (mkdir(inside.text, S_IRWXU) != 0 && errno != EEXIST)
        return fail_errno(ERROR_SYSTEM, "cannot create %s", inside.text);
    TRY(take(draft, inside.text));
    return has(inside.text, PLAN_NAME) ? follow_plan(draft) : OK;
}

Status draft_clear(const Draft *draft) {
    Names names;
    Status status = folder_list(draft->partial.text, &names);
    for (int i = 0; i < names.count && status == OK; i++)
        status = path_remove(path_join(draft->partial.text, names.items[i]).text);
    names_free(&names);
    return status;
}

void draft_retire(Draft *draft, const char *name, Fate fate) {
    json_object_set_new(draft->retired, name, json_integer(fate));
}

void draft_install(Draft *draft, const char *name) {
    json_object_set_new(draft->installed, name, json_true());
}

static Status pass_access_on(const Draft *draft) {
    const char *name;
    json_t *value;
    json_object_foreach(draft->installed, name, value) {
        Path old = path_join(draft->target.text, name), new = path_join(draft->partial.text, name);
        struct stat info;
        if (lstat(old.text, &info) == 0 && S_ISREG(info.st_mode))
            TRY(place_copy_access(old.text, new.text));
    }
    return OK;
}

Status draft_publish(Draft *draft) {
    const char *target = draft->target.text;
    TRY(draft->lease ? remote_store->confirm(draft->lease) : folder_sync(draft->partial.text));
    if (!draft->lease && !path_exists(target))
        return path_commit(draft->partial.text, target);
    if (json_object_size(draft->retired) + json_object_size(draft->installed) == 0)
        return OK;
    if (strcmp(draft->partial.text, draft_inside(target).text) != 0 && !move_inside(draft))
        return fail_errno(ERROR_SYSTEM, "cannot write in %s", target);
    TRY(pass_access_on(draft));
    TRY(json_save(path_join(draft->partial.text, PLAN_NAME).text,
                  json_pack("{s:o, s:O, s:O}", "aside",
                            json_bytes(free_aside_name(target, "").text), "retire", draft->retired,
                            "install", draft->installed)));
    return follow_plan(draft);
}

/* Once it has been renamed, its name may be another writer's. */
static bool is_still_ours(const Draft *draft) {
    struct stat held, named;
    if (draft->lease)
        return remote_store->confirm(draft->lease) == OK;
    return draft->locked && fstat(draft->lock, &held) == 0 &&
           lstat(draft->partial.text, &named) == 0 && held.st_ino == named.st_ino;
}

void draft_close(Draft *draft, bool keep) {
    Failure reported = {0}; /* the caller's message must outlast a failure here */
    failure_keep(&reported, ERROR_SYSTEM);
    if (!keep && is_still_ours(draft) && !has(draft->partial.text, PLAN_NAME))
        (void)path_remove(draft->partial.text);
    if (draft->lease)
        remote_store->unlock(draft->lease);
    (void)failure_raise(&reported);
    if (draft->locked)
        close(draft->lock);
    json_decref(draft->retired);
    json_decref(draft->installed);
    *draft = (Draft){0};
}

Status draft_settle(const char *target, const char *suffix) {
    Draft draft;
    Status status = draft_open(target, suffix, "process", &draft);
    draft_close(&draft, false);
    return status;
}
