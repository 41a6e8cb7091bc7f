#include "base/output/stamp.h"

#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/output/place.h"

#define STAMP_ATTRIBUTE "user.tessera"
#define STAMP_SUFFIX ".tessera.stamp"

static json_t *checksum_of(const File *file) {
    XXH3_state_t *state = XXH3_createState();
    int64_t block_bytes = file_block_bytes(file);
    char *block = NEW(char, block_bytes);
    bool read = state && XXH3_64bits_reset(state) == XXH_OK;
    for (int64_t at = 0; read && at < file->bytes; at += block_bytes) {
        int64_t bytes = min64(block_bytes, file->bytes - at);
        read = file_read(file, at, block, bytes) == OK;
        XXH3_64bits_update(state, block, (size_t)bytes);
    }
    json_t *checksum = read ? json_hex(XXH3_64bits_digest(state)) : json_null();
    free(block);
    XXH3_freeState(state);
    return checksum;
}

void inventory_add(json_t *inventory, const char *folder, const char *name) {
    Path path = path_join(folder, name);
    struct stat info;
    File file = {0};
    bool regular =
        (path_is_url(folder) || (lstat(path.text, &info) == 0 && S_ISREG(info.st_mode))) &&
        file_open(path.text, &file) == OK;
    json_object_set_new(inventory, name, regular ? checksum_of(&file) : json_null());
    file_close(&file);
}

bool inventory_agrees(const json_t *one, const json_t *other, const char *name) {
    return json_equal(json_present(one, name), json_present(other, name));
}

json_t *stamp_read(const char *path) {
    json_t *object;
    if (path_is_url(path))
        return json_read(place_beside(path, STAMP_SUFFIX).text, &object) == OK ? object : NULL;
    char *text = NEW(char, XATTR_SIZE_MAX);
    ssize_t bytes = getxattr(path, STAMP_ATTRIBUTE, text, XATTR_SIZE_MAX);
    json_t *stamp = bytes > 0 ? json_loadb(text, (size_t)bytes, 0, NULL) : NULL;
    free(text);
    return stamp;
}

static bool write_attribute(const char *path, const json_t *stamp) {
    char *text = json_dumps(stamp, JSON_COMPACT);
    bool written = text && setxattr(path, STAMP_ATTRIBUTE, text, strlen(text), 0) == 0;
    free(text);
    return written;
}

void stamp_write(const char *path, json_t *stamp) {
    if (path_is_url(path)) {
        (void)json_save(place_beside(path, STAMP_SUFFIX).text, json_incref(stamp));
    } else if (!write_attribute(path, stamp)) {
        json_object_del(stamp, STAMP_FILES);
        write_attribute(path, stamp);
    }
    json_decref(stamp);
}
