/* Files written one after another into a draft: as a folder or, where the target's name ends in
 * .tar, .tar.gz, .tgz, .tar.zst, .tar.xz or .zip, as an archive with the files at its top level.
 * export_target.h publishes them. */
#pragma once

#include <xxhash.h>

#include "base/file.h"
#include "base/output/draft.h"

typedef struct {
    Draft draft;
    File file; /* the one being written, or the archive */
    struct archive *archive;
    Failure write_failure;
    json_t *files; /* the inventory of those that are complete */
    Path name;     /* of the one being written, with its checksum so far */
    XXH3_state_t *checksum;
} ExportWriter;

/* The ending that makes `target` an archive, or "". */
const char *export_writer_suffix(const char *target);

/* Close it even if this fails. */
Status export_writer_open(const char *target, ExportWriter *writer);
/* Gives a target that is new the permissions of another export, if that is there. */
Status export_writer_imitate(const ExportWriter *writer, const char *other);
/* Starts the next file, which may be in a folder. Exactly `bytes` must then be appended. */
Status export_writer_add(ExportWriter *writer, const char *name, int64_t bytes);
Status export_writer_append(ExportWriter *writer, const void *data, int64_t bytes);
/* A whole file. The second releases `value`. */
Status export_writer_put(ExportWriter *writer, const char *name, const void *data, int64_t bytes);
Status export_writer_put_json(ExportWriter *writer, const char *name, json_t *value);
/* Ends the last file, and syncs it. */
Status export_writer_finish(ExportWriter *writer);
/* Where an archive lies in the draft. In a bucket it is an unfinished upload to the target. */
Path export_writer_archive(const ExportWriter *writer);
/* Puts it at the target, atomically. */
Status export_writer_commit_archive(ExportWriter *writer);
/* Discards what was not published. Does nothing to a writer that is zeroed. */
void export_writer_close(ExportWriter *writer);

/* The start of an existing archive's first file, as a string; false if it has none called `name`.
 */
bool export_writer_peek(const char *path, const char *name, char *text, int64_t capacity);
/* The inventory of an existing archive, as far as it can be read. The caller releases it. */
json_t *export_writer_inventory(const char *path);
