/* A path that the user names for output: where it lies, and who may read what is put there. */
#pragma once

#include "base/path.h"

/* `new/../model` will be `model` once `new` is made, so it is taken for that now. Any path without
 * such a detour is given back as it is. */
Path place_resolve(const char *path);
/* Whether anything has the name, even a link that leads nowhere. */
bool place_is_taken(const char *path);
/* Whether `path` is `folder` or lies below it, through whatever links and mounts. Neither need
 * exist. */
bool place_is_within(const char *path, const char *folder);
/* Whether replacing the files at `target` could change `input`: it is there, or it is a folder of
 * links to files there. */
bool place_holds(const char *target, const char *input);

/* .NAME`suffix` in the same folder. For a whole bucket that is the bucket itself. */
Path place_beside(const char *path, const char *suffix);
/* Whether what belongs with `path` can lie beside it. Beside a mount point is another disk, often
 * one that goes with its container. */
bool place_has_room_beside(const char *path);
/* Refuses a target that can be neither made nor changed. */
Status place_check(const char *target, bool is_folder);

/* Gives `to` the mode and the ACL of `from` and, as far as this user may, its owner and group. */
Status place_copy_access(const char *from, const char *to);
