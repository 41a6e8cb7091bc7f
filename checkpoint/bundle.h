/* Files written one after another that appear together or not at all: as a folder or, where the
 * target's name ends in .tar, .tar.gz, .tgz, .tar.zst, .tar.xz or .zip, as an archive with the
 * files at its top level. */
#pragma once

#include "base/file.h"
#include "base/json.h"

typedef struct {
    Draft draft;
    int lock;  /* on the draft, so that two writers of one target do not mix their files */
    File file; /* the one being written, or the archive */
    struct archive *archive;
    Failure write_failure;
} Bundle;

/* The ending that makes `target` an archive, or "". */
const char *bundle_suffix(const char *target);

/* Close it even if this fails. */
Status bundle_open(const char *target, Bundle *bundle);
/* Starts the next file, which may be in a folder. Exactly `bytes` must then be appended. */
Status bundle_add(Bundle *bundle, const char *name, int64_t bytes);
Status bundle_append(Bundle *bundle, const void *data, int64_t bytes);
/* A whole file. The second releases `value`. */
Status bundle_put(Bundle *bundle, const char *name, const void *data, int64_t bytes);
Status bundle_put_json(Bundle *bundle, const char *name, json_t *value);
/* Replaces whatever is at the target. */
Status bundle_publish(Bundle *bundle);
/* Discards what was not published. Does nothing to a bundle that is zeroed. */
void bundle_close(Bundle *bundle);

/* The start of an existing archive's first file, as a string; false if it has none called `name`.
 */
bool bundle_peek(const char *path, const char *name, char *text, int64_t capacity);
