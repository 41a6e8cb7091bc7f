#include "engine/run/data/prepared_copies.h"

#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"

#define MARK_PREFIX ".also-"

/* It is there from before a folder is made until that has been compared with the others. */
static Path unsettled_mark(const char *folder) {
    return path_format("%s/.%s.unsettled", path_parent(folder).text, path_name(folder).text);
}

static Path mark_in(const char *earlier, const char *folder) {
    return path_format("%s/" MARK_PREFIX "%s", earlier, path_name(folder).text);
}

static bool has_mark(const char *earlier, const char *folder) {
    return path_exists(mark_in(earlier, folder).text);
}

static bool is_any(const char *earlier, const char *folder) {
    (void)earlier, (void)folder;
    return true;
}

static int count_unmarked(const char *folder) {
    Names names;
    int count = folder_list(folder, &names) == OK ? 0 : -1;
    for (int i = 0; i < names.count; i++)
        count += strncmp(names.items[i], MARK_PREFIX, strlen(MARK_PREFIX)) != 0;
    names_free(&names);
    return count;
}

static bool is_copy(const char *earlier, const char *fresh) {
    if (!path_is_folder(fresh))
        return files_are_equal(earlier, fresh);
    Names names;
    bool same = folder_list(fresh, &names) == OK && names.count == count_unmarked(earlier);
    for (int i = 0; i < names.count && same; i++)
        same =
            is_copy(path_join(earlier, names.items[i]).text, path_join(fresh, names.items[i]).text);
    names_free(&names);
    return same;
}

/* The first of the other folders of tokens that `suits`; `found` may be NULL. */
static bool find_other(const char *folder, bool (*suits)(const char *other, const char *folder),
                       Path *found) {
    Path parent = path_parent(folder), own = path_name(folder);
    Names names;
    bool any = false;
    (void)folder_list(parent.text, &names);
    for (int i = 0; i < names.count && !any; i++) {
        const char *name = names.items[i];
        Path other = path_join(parent.text, name);
        any = strlen(name) == strlen(own.text) && !name[strspn(name, "0123456789abcdef")] &&
              strcmp(name, own.text) != 0 && !path_exists(unsettled_mark(other.text).text) &&
              suits(other.text, folder);
        if (any && found)
            *found = other;
    }
    names_free(&names);
    return any;
}

bool prepared_copies_exist(const char *folder) {
    return path_exists(folder) || find_other(folder, has_mark, NULL);
}

Status prepared_copies_begin(const char *folder) {
    return find_other(folder, is_any, NULL) ? file_save(unsettled_mark(folder).text, "", 0) : OK;
}

void prepared_copies_abandon(const char *folder) {
    unlink(unsettled_mark(folder).text);
    rmdir(path_parent(folder).text); /* if it holds nothing */
}

Status prepared_copies_settle(const char *folder, Path *kept) {
    Path unsettled = unsettled_mark(folder);
    *kept = path_format("%s", folder);
    bool is_repeated = find_other(folder, has_mark, kept);
    if (!path_exists(unsettled.text))
        return OK;
    if (is_repeated || find_other(folder, is_copy, kept)) {
        TRY(file_save(mark_in(kept->text, folder).text, "", 0));
        TRY(folder_sync(kept->text));
        TRY(path_remove(folder));
        log_info("those are the tokens that %s already holds, so only that copy is kept",
                 kept->text);
    }
    TRY(path_remove(unsettled.text));
    return folder_sync(path_parent(folder).text);
}
