/* Paths, as values that need no freeing, and the folders that they name. A path may be a bucket's
 * URL, as base/remote.h describes. */
#pragma once

#include <limits.h>
#include <stdint.h>

#include "base/error.h"
#include "base/remote.h"

/* One byte over the system's limit, so that a path that was cut short is refused as too long. */
typedef struct {
    char text[PATH_MAX + 1];
} Path;

Path path_format(const char *format, ...) PRINTF_LIKE(1);
Path path_join(const char *folder, const char *name);
Path path_parent(const char *path);
Path path_name(const char *path);
/* Without links or dots, as far as the path exists. */
Path path_absolute(const char *path);
/* Whether an absolute path has no parent: / or s3://BUCKET. */
bool path_is_root(const char *path);
bool path_is_same(const char *one, const char *other);
/* Of any text. It heeds case, which the next ignores. */
bool starts_with(const char *text, const char *start);
bool path_has_suffix(const char *path, const char *suffix);
/* As one word for a shell. */
Path shell_quoted(const char *text);

/* True also where a failing disk cannot say, so that what is there is never taken for absent. */
bool path_exists(const char *path);
bool path_is_folder(const char *path);

typedef struct Names {
    char **items;
    int count;
} Names;

void names_add(Names *names, const char *name);
/* Into byte order. */
void names_sort(Names *names);
void names_free(Names *names);

/* The entries other than . and .., in byte order. */
Status folder_list(const char *folder, Names *names);
/* Makes the folder and its parents, durably. */
Status folder_create(const char *folder);
Status folder_sync(const char *folder);
/* Removes a file, or a folder with all in it. A path that does not exist is no error. */
Status path_remove(const char *path);
/* Renames, and syncs the folder of `to`. In a bucket it is not atomic. */
Status path_commit(const char *from, const char *to);
/* The bytes free on the file system that holds, or will hold, `path`; -1 if unknown. */
int64_t path_free_bytes(const char *path);
