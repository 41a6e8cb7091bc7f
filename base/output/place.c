#include "base/output/place.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/memory.h"

#define ACL_ATTRIBUTE "system.posix_acl_access"
#define PROBE_SUFFIX ".tessera.probe"

Path place_resolve(const char *path) {
    Path resolved = path_format("%s", path);
    for (;;) {
        Path absolute = path_format("%s/", path_absolute(resolved.text).text);
        char *dots = strstr(absolute.text, "/../");
        if (!dots || absolute.text[0] != '/')
            return resolved;
        *dots = '\0';
        resolved = path_join(path_parent(absolute.text).text, dots + strlen("/../"));
        size_t length = strlen(resolved.text);
        if (length > 1)
            resolved.text[length - 1] = '\0';
    }
}

bool place_is_taken(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0 || path_exists(path);
}

bool place_is_within(const char *path, const char *folder) {
    Path outer = path_absolute(folder);
    struct stat wanted, info;
    bool exists = stat(outer.text, &wanted) == 0;
    for (Path at = path_absolute(path);; at = path_parent(at.text)) {
        if (strcmp(at.text, outer.text) == 0 ||
            (exists && S_ISDIR(wanted.st_mode) && stat(at.text, &info) == 0 &&
             info.st_dev == wanted.st_dev && info.st_ino == wanted.st_ino))
            return true;
        if (path_is_root(at.text))
            return false;
    }
}

bool place_holds(const char *target, const char *input) {
    if (!path_exists(target) || !path_exists(input))
        return false;
    Names names = {0};
    bool holds = place_is_within(input, target);
    if (!holds && path_is_folder(input))
        (void)folder_list(input, &names);
    for (int i = 0; i < names.count && !holds; i++) {
        Path entry = path_join(input, names.items[i]);
        struct stat info;
        holds = lstat(entry.text, &info) == 0 && S_ISLNK(info.st_mode) &&
                !path_is_folder(entry.text) && place_is_within(entry.text, target);
    }
    names_free(&names);
    return holds;
}

/* Only the attribute shows a bind mount from the same disk, and only Linux 5.8 and later have it.
 */
static bool is_mount(const char *path) {
    struct statx own, above;
    return statx(AT_FDCWD, path, 0, 0, &own) == 0 &&
           statx(AT_FDCWD, path_parent(path).text, 0, 0, &above) == 0 &&
           (own.stx_attributes & STATX_ATTR_MOUNT_ROOT ||
            (S_ISDIR(own.stx_mode) && (own.stx_dev_major != above.stx_dev_major ||
                                       own.stx_dev_minor != above.stx_dev_minor)));
}

Path place_beside(const char *path, const char *suffix) {
    Path own = path_absolute(path);
    return path_join(path_parent(own.text).text,
                     path_format(".%s%s", path_name(own.text).text, suffix).text);
}

bool place_has_room_beside(const char *path) {
    Path own = path_absolute(path);
    if (path_is_url(path))
        return !path_is_root(own.text);
    return !path_is_folder(own.text) ||
           (!is_mount(own.text) && access(path_parent(own.text).text, W_OK) == 0);
}

static Status check_in_bucket(const char *target, bool is_folder) {
    Status status = remote_store->try_writing(place_beside(target, PROBE_SUFFIX).text);
    if (status != ERROR_INPUT || !is_folder)
        return status;
    Failure beside = {0};
    failure_keep(&beside, status);
    Path below = path_join(target, "final");
    if (remote_store->try_writing(place_beside(below.text, PROBE_SUFFIX).text) != OK)
        return failure_raise(&beside);
    return fail(ERROR_INPUT,
                "these keys may write in %s but not beside it, where its working files go; give a "
                "name inside it, such as %s",
                target, below.text);
}

Status place_check(const char *target, bool is_folder) {
    if (path_is_url(target))
        return check_in_bucket(target, is_folder);
    Path at = path_absolute(target);
    if (!is_folder && is_mount(at.text))
        return fail(ERROR_INPUT, "%s is a mounted file, which cannot be replaced; mount its folder",
                    target);
    if (!is_folder && path_exists(at.text))
        at = path_parent(at.text);
    for (; !path_exists(at.text) && strlen(at.text) > 1; at = path_parent(at.text))
        if (place_is_taken(at.text))
            return fail(ERROR_INPUT, "%s is a link that leads nowhere; make or mount its target",
                        at.text);
    if (!path_is_folder(at.text) || access(at.text, W_OK | X_OK) != 0)
        return fail(ERROR_INPUT, "%s is not a folder that can be written to", at.text);
    return OK;
}

static bool copy_acl(const char *from, const char *to) {
    char *acl = NEW(char, XATTR_SIZE_MAX);
    ssize_t bytes = getxattr(from, ACL_ATTRIBUTE, acl, XATTR_SIZE_MAX);
    bool copied = bytes <= 0 || setxattr(to, ACL_ATTRIBUTE, acl, (size_t)bytes, 0) == 0;
    if (bytes <= 0)
        removexattr(to, ACL_ATTRIBUTE); /* which its folder may have given it */
    free(acl);
    return copied;
}

Status place_copy_access(const char *from, const char *to) {
    struct stat info;
    if (path_is_url(from))
        return OK;
    if (stat(from, &info) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot open %s", from);
    /* Another group gets no more than everyone has. */
    if (chown(to, info.st_uid, info.st_gid) != 0 && chown(to, (uid_t)-1, info.st_gid) != 0)
        info.st_mode &= ~(mode_t)S_IRWXG | (info.st_mode & S_IRWXO) << 3;
    /* File systems without permissions, such as FAT and many FUSE mounts, refuse any change. */
    if (!copy_acl(from, to) || (chmod(to, info.st_mode & ALLPERMS) != 0 && errno != EPERM &&
                                errno != ENOTSUP && errno != ENOSYS))
        return fail_errno(ERROR_SYSTEM, "cannot give %s the permissions of %s", to, from);
    return OK;
}
