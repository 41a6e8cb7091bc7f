#include "data/selection/folder_visits.h"

#include <search.h>
#include <stdlib.h>

#include "base/memory.h"

enum { MAX_DEPTH = 64, MAX_VISITS = 64 };

typedef struct {
    dev_t device;
    ino_t inode;
    int count;
    bool is_entered;
} Visited;

static int compare(const void *left, const void *right) {
    const Visited *a = left, *b = right;
    return a->device != b->device ? (a->device > b->device) - (a->device < b->device)
                                  : (a->inode > b->inode) - (a->inode < b->inode);
}

static Visited *find_or_add(FolderVisits *visits, const struct stat *info) {
    Visited *fresh = NEW(Visited, 1);
    *fresh = (Visited){.device = info->st_dev, .inode = info->st_ino};
    Visited **found = tsearch(fresh, &visits->tree, compare);
    if (!found)
        memory_exhausted();
    if (*found != fresh)
        free(fresh);
    return *found;
}

Status folder_visits_enter(FolderVisits *visits, const char *path, const struct stat *info) {
    Visited *folder = find_or_add(visits, info);
    if (folder->is_entered)
        return fail(ERROR_INPUT,
                    "%s leads back to a folder that it is in, so its symbolic links make a loop; "
                    "remove the link",
                    path);
    if (++folder->count > MAX_VISITS)
        return fail(ERROR_INPUT,
                    "symbolic links lead to the folder %s in more than %d ways; remove them, and "
                    "repeat data with --data-weights",
                    path, MAX_VISITS);
    if (visits->depth > MAX_DEPTH)
        return fail(ERROR_INPUT, "%s is more than %d folders deep", path, MAX_DEPTH);
    folder->is_entered = true;
    visits->depth++;
    return OK;
}

void folder_visits_leave(FolderVisits *visits, const struct stat *info) {
    find_or_add(visits, info)->is_entered = false;
    visits->depth--;
}

void folder_visits_free(FolderVisits *visits) {
    tdestroy(visits->tree, free);
    *visits = (FolderVisits){0};
}
