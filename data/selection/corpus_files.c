#include "data/selection/corpus_files.h"

#include <fnmatch.h>
#include <glob.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/numbers.h"
#include "base/output/draft.h"
#include "data/selection/folder_visits.h"

typedef struct {
    Path out;
    const char *pattern; /* what followed a double star, or NULL */
    Names *files;
} Walk;

bool corpus_files_ignore(const char *path) {
    static const char *const names[] = {"__MACOSX",          "Thumbs.db",          "desktop.ini",
                                        "dataset_info.json", "dataset_infos.json", "state.json",
                                        "dataset_dict.json", "lost+found"};
    for (size_t length; *path; path += length + (path[length] == '/')) {
        length = strcspn(path, "/");
        if (*path == '.' && strspn(path, ".") < length)
            return true;
        for (int i = 0; i < COUNT_OF(names); i++)
            if (strlen(names[i]) == length && strncmp(path, names[i], length) == 0)
                return true;
    }
    return false;
}

static bool end_matches(const char *pattern, const char *path) {
    for (const char *at = path; at; at = strchr(at, '/'))
        if (fnmatch(pattern, at += *at == '/', FNM_PATHNAME) == 0)
            return true;
    return false;
}

/* A run's data/ may be the corpus itself, and then holds the folders of its tokens too. */
static bool is_output(const Walk *walk, const char *folder) {
    Path own = path_absolute(folder);
    return strcmp(own.text, walk->out.text) == 0 ||
           (strcmp(path_parent(own.text).text, path_join(walk->out.text, "data").text) == 0 &&
            path_exists(path_join(folder, "tokens-000000.h5").text));
}

static Status add_found(const Walk *walk, const char *path, FolderVisits *visits) {
    struct stat info;
    if (stat(path, &info) != 0)
        return fail_errno(ERROR_INPUT, "cannot open %s", path);
    if (!S_ISDIR(info.st_mode)) {
        /* A pipe that merely lies in a folder would never end. */
        if ((visits->depth == 0 || S_ISREG(info.st_mode)) &&
            (!walk->pattern || end_matches(walk->pattern, path)))
            names_add(walk->files, path);
        return OK;
    }
    if (is_output(walk, path))
        return OK;
    if (visits->depth > 0 && path_exists(path_join(path, RUN_MARKER).text)) {
        log_warning("%s is a run's folder, so it is not read as text", path);
        return OK;
    }
    TRY(draft_check_whole(path));
    TRY(folder_visits_enter(visits, path, &info));
    Names entries;
    Status status = folder_list(path, &entries);
    for (int i = 0; i < entries.count && status == OK; i++)
        if (!corpus_files_ignore(entries.items[i]))
            status = add_found(walk, path_join(path, entries.items[i]).text, visits);
    names_free(&entries);
    folder_visits_leave(visits, &info);
    return status;
}

static Status add_path(const Walk *walk, const char *path) {
    FolderVisits visits = {0};
    Status status = add_found(walk, path, &visits);
    folder_visits_free(&visits);
    return status;
}

static Status add_named(Walk walk, const char *path, Selection *selection) {
    Names found = {0};
    walk.files = &found;
    Status status = add_path(&walk, path);
    if (status == OK && path_is_folder(path))
        status = selection_add_folder(selection, path, &found);
    else if (status == OK)
        selection_add_file(selection, path);
    names_free(&found);
    return status;
}

/* A folder that matches is read as one that is named, unless a double star picks from it. */
static Status add_matches(Walk walk, const char *pattern, Selection *selection) {
    const char *stars = strstr(pattern, "**/");
    Path start = path_format("%.*s", (int)(stars ? stars - pattern : PATH_MAX), pattern);
    Names files = {0};
    walk.pattern = stars && stars[3] ? stars + 3 : NULL;
    walk.files = &files;
    int before = selection->files.count;
    glob_t found = {0};
    Status status = OK;
    if (glob(start.text[0] ? start.text : ".", GLOB_BRACE, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc && status == OK; i++) {
            if (stars || !path_is_folder(found.gl_pathv[i])) {
                status = add_path(&walk, found.gl_pathv[i]);
                continue;
            }
            selection_add_matches(selection, &files);
            names_free(&files);
            status = add_named(walk, found.gl_pathv[i], selection);
        }
    globfree(&found);
    selection_add_matches(selection, &files);
    names_free(&files);
    if (status == OK && selection->files.count == before)
        return fail(ERROR_INPUT, "no file matches %s", pattern);
    return status;
}

Status corpus_files_list(const Names *named, const char *out, Selection *selection) {
    Walk walk = {out ? path_absolute(out) : (Path){""}, NULL, NULL};
    for (int i = 0; i < named->count; i++) {
        const char *name = named->items[i];
        if (strcmp(name, STANDARD_INPUT) == 0)
            selection_add_file(selection, name);
        else if (!path_exists(name) && strpbrk(name, "*?[{"))
            TRY(add_matches(walk, name, selection));
        else
            TRY(add_named(walk, name, selection));
    }
    if (selection->files.count == 0)
        return fail(ERROR_INPUT, "the input holds no text: %s has no files", named->items[0]);
    return OK;
}
