#include "base/path.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/escape.h"
#include "base/memory.h"

Path path_format(const char *format, ...) {
    Path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

Path path_join(const char *folder, const char *name) {
    return path_format("%s%s%s", folder, path_has_suffix(folder, "/") ? "" : "/", name);
}

Path path_parent(const char *path) {
    Path copy = path_format("%s", path);
    Path parent = path_format("%s", dirname(copy.text));
    return path_is_url(path) && !path_is_url(parent.text) ? path_absolute(path) : parent;
}

Path path_name(const char *path) {
    Path copy = path_format("%s", path);
    return path_format("%s", basename(copy.text));
}

static Path without_spare_slashes(const char *url) {
    Path result = {URL_SCHEME};
    size_t length = strlen(URL_SCHEME);
    for (url += length; *url && length < PATH_MAX; url++)
        if (*url != '/' || (url[1] && url[1] != '/'))
            result.text[length++] = *url;
    return result;
}

Path path_absolute(const char *path) {
    if (path_is_url(path))
        return without_spare_slashes(path);
    Path result, known = path_format("%s", path), rest = {""};
    while (!realpath(known.text, result.text)) {
        Path parent = path_parent(known.text);
        if (strcmp(parent.text, known.text) == 0)
            return path_format("%s", path);
        rest = path_format("/%s%s", path_name(known.text).text, rest.text);
        known = parent;
    }
    return rest.text[0] ? path_join(result.text, rest.text + 1) : result;
}

bool path_is_root(const char *path) {
    return path_is_url(path) ? !strchr(path + strlen(URL_SCHEME), '/') : strlen(path) <= 1;
}

bool path_is_same(const char *one, const char *other) {
    return strcmp(path_absolute(one).text, path_absolute(other).text) == 0;
}

bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

bool path_has_suffix(const char *path, const char *suffix) {
    size_t length = strlen(path), tail = strlen(suffix);
    return length >= tail && strcasecmp(path + length - tail, suffix) == 0;
}

/* In this form a shell reads escapes, so the word is still right once the log has shown it. */
static Path shell_escaped(const char *text) {
    Path word = {""};
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        word = path_format(*at < ' ' || *at > '~' || strchr("'\\", *at) ? "%s\\x%02x" : "%s%c",
                           word.text, *at);
    return path_format("$'%s'", word.text);
}

Path shell_quoted(const char *text) {
    if (escape_is_needed(text))
        return shell_escaped(text);
    Path quoted = {"'"};
    bool plain = *text;
    for (const char *at = text; *at; at++) {
        plain &= isalnum((unsigned char)*at) || strchr("/._-+:=,", *at);
        quoted = path_format(*at == '\'' ? "%s'\\'%c" : "%s%c", quoted.text, *at);
    }
    return plain ? path_format("%s", text) : path_format("%s'", quoted.text);
}

bool path_exists(const char *path) {
    if (path_is_url(path))
        return remote_store->exists(path);
    return access(path, F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR && errno != ELOOP &&
                                       errno != ENAMETOOLONG && errno != EACCES);
}

bool path_is_folder(const char *path) {
    if (path_is_url(path))
        return remote_store->is_folder(path);
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

void names_add(Names *names, const char *name) {
    APPEND(names->items, names->count) = memory_format("%s", name);
}

void names_free(Names *names) {
    for (int i = 0; i < names->count; i++)
        free(names->items[i]);
    free(names->items);
    *names = (Names){0};
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void names_sort(Names *names) {
    if (names->items)
        qsort(names->items, (size_t)names->count, sizeof *names->items, compare_names);
}

Status folder_list(const char *folder, Names *names) {
    *names = (Names){0};
    if (path_is_url(folder))
        return remote_store->list(folder, names);
    DIR *directory = opendir(folder);
    if (!directory)
        return fail_errno(ERROR_INPUT, "cannot list %s", folder);
    const struct dirent *entry;
    for (errno = 0; (entry = readdir(directory)); errno = 0)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            names_add(names, entry->d_name);
    Status status = errno ? fail_errno(ERROR_SYSTEM, "cannot list %s", folder) : OK;
    closedir(directory);
    if (status != OK)
        names_free(names);
    names_sort(names);
    return status;
}

Status folder_sync(const char *folder) {
    if (path_is_url(folder))
        return OK;
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(ERROR_SYSTEM, "cannot open %s", folder);
    /* Some network file systems do not sync folders, and say so with EINVAL. */
    Status status = fsync(descriptor) == 0 || errno == EINVAL
                        ? OK
                        : fail_errno(ERROR_SYSTEM, "cannot sync %s", folder);
    close(descriptor);
    return status;
}

Status folder_create(const char *folder) {
    if (path_is_url(folder) || path_is_folder(folder))
        return OK;
    Path parent = path_parent(folder);
    if (strcmp(parent.text, folder) != 0)
        TRY(folder_create(parent.text));
    if (mkdir(folder, 0777) == 0)
        return folder_sync(parent.text);
    if (errno == EEXIST)
        return path_is_folder(folder) ? OK
                                      : fail(ERROR_INPUT, "%s is a file, not a folder", folder);
    bool disk = errno == ENOSPC || errno == EIO || errno == EDQUOT;
    return fail_errno(disk ? ERROR_SYSTEM : ERROR_INPUT, "cannot create %s", folder);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path) == 0 || errno == ENOENT ? 0 : -1;
}

Status path_remove(const char *path) {
    if (path_is_url(path))
        return remote_store->remove(path);
    if (nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
        return fail_errno(ERROR_SYSTEM, "cannot remove %s", path);
    return OK;
}

Status path_commit(const char *from, const char *to) {
    if (path_is_url(from))
        return remote_store->move(from, to);
    if (rename(from, to) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot rename %s to %s", from, to);
    return folder_sync(path_parent(to).text);
}

int64_t path_free_bytes(const char *path) {
    if (path_is_url(path))
        return -1;
    struct statvfs info;
    for (Path at = path_absolute(path); statvfs(at.text, &info) != 0; at = path_parent(at.text))
        if (strlen(at.text) <= 1)
            return -1;
    return (int64_t)(info.f_bavail * info.f_frsize);
}
