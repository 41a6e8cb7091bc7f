/* Keeps a walk that follows links finite, and in proportion to what is on the disk. */
#pragma once

#include <sys/stat.h>

#include "base/error.h"

/* Zeroed, it has seen no folder. */
typedef struct {
    void *tree;
    int depth;
} FolderVisits;

/* Refuses a folder that the walk is already inside, that links have led to many times, or that lies
 * very deep. Each call that passes is followed by folder_visits_leave(). */
Status folder_visits_enter(FolderVisits *visits, const char *path, const struct stat *info);
void folder_visits_leave(FolderVisits *visits, const struct stat *info);
void folder_visits_free(FolderVisits *visits);
