#include "checkpoint/hf/export_writer.h"

#include <archive.h>
#include <archive_entry.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/output/place.h"

enum { BLOCK_BYTES = 1 << 16 };

/* Weights barely compress, so each takes its fastest level. */
static const struct ArchiveKind {
    const char *suffix;
    int (*format)(struct archive *), (*filter)(struct archive *);
    const char *options;
} kinds[] = {
#define TAR archive_write_set_format_pax_restricted
    {".tar", TAR, archive_write_add_filter_none, ""},
    {".tar.gz", TAR, archive_write_add_filter_gzip, "compression-level=1"},
    {".tgz", TAR, archive_write_add_filter_gzip, "compression-level=1"},
    {".tar.zst", TAR, archive_write_add_filter_zstd, "compression-level=1"},
    {".tar.xz", TAR, archive_write_add_filter_xz, "compression-level=0"},
    {".zip", archive_write_set_format_zip, archive_write_add_filter_none, "compression-level=1"},
};

static const struct ArchiveKind *kind_of(const char *target) {
    for (int i = 0; i < COUNT_OF(kinds); i++)
        if (path_has_suffix(target, kinds[i].suffix))
            return &kinds[i];
    return NULL;
}

const char *export_writer_suffix(const char *target) {
    return kind_of(target) ? target + strlen(target) - strlen(kind_of(target)->suffix) : "";
}

Path export_writer_archive(const ExportWriter *writer) {
    const Draft *draft = &writer->draft;
    return path_is_url(draft->target.text) ? draft->target
                                           : path_join(draft->partial.text, "archive");
}

static la_ssize_t write_block(struct archive *archive, void *context, const void *data,
                              size_t bytes) {
    ExportWriter *writer = context;
    if (writer->file.path)
        failure_keep(&writer->write_failure, file_append(&writer->file, data, (int64_t)bytes));
    if (writer->file.path && writer->write_failure.status == OK)
        return (la_ssize_t)bytes;
    archive_set_error(archive, EIO, "the write failed");
    return -1;
}

static Status check(const ExportWriter *writer, bool worked) {
    TRY(failure_raise(&writer->write_failure));
    if (worked)
        return OK;
    const char *reason = archive_error_string(writer->archive);
    return fail(ERROR_SYSTEM, "cannot write %s: %s", writer->draft.target.text,
                reason ? reason : "libarchive gave no reason");
}

static Status open_archive(ExportWriter *writer, const struct ArchiveKind *kind) {
    TRY(file_create(export_writer_archive(writer).text, &writer->file));
    struct archive *archive = writer->archive = archive_write_new();
    if (!archive)
        return fail(ERROR_SYSTEM, "no memory for an archive");
    return check(writer,
                 kind->format(archive) == ARCHIVE_OK && kind->filter(archive) == ARCHIVE_OK &&
                     archive_write_set_options(archive, kind->options) == ARCHIVE_OK &&
                     archive_write_set_bytes_per_block(archive, BLOCK_BYTES) == ARCHIVE_OK &&
                     archive_write_set_bytes_in_last_block(archive, 1) == ARCHIVE_OK &&
                     archive_write_open(archive, writer, NULL, write_block, NULL) == ARCHIVE_OK);
}

Status export_writer_open(const char *target, ExportWriter *writer) {
    *writer = (ExportWriter){.files = json_object(), .checksum = XXH3_createState()};
    if (!writer->checksum)
        return fail(ERROR_SYSTEM, "no memory for a checksum");
    TRY(draft_open(target, DRAFT_SUFFIX, "process", &writer->draft));
    TRY(draft_clear(&writer->draft));
    if (kind_of(target))
        draft_make_private(&writer->draft); /* the archive that it replaces may be */
    return kind_of(target) ? open_archive(writer, kind_of(target)) : OK;
}

Status export_writer_imitate(const ExportWriter *writer, const char *other) {
    if (path_exists(writer->draft.target.text) || access(other, W_OK) != 0)
        return OK;
    return place_copy_access(other,
                             writer->archive ? writer->file.path : writer->draft.partial.text);
}

static void note_file(ExportWriter *writer) {
    if (writer->name.text[0])
        json_object_set_new(writer->files, writer->name.text,
                            json_hex(XXH3_64bits_digest(writer->checksum)));
    XXH3_64bits_reset(writer->checksum);
}

Status export_writer_add(ExportWriter *writer, const char *name, int64_t bytes) {
    note_file(writer);
    writer->name = path_format("%s", name);
    if (!writer->archive) {
        Path path = path_join(writer->draft.partial.text, name);
        if (writer->file.path)
            TRY(file_finish(&writer->file));
        TRY(folder_create(path_parent(path.text).text));
        TRY(file_create(path.text, &writer->file));
        file_expect(&writer->file, bytes);
        return strchr(name, '/') ? folder_sync(path_parent(path.text).text) : OK;
    }
    struct archive_entry *entry = archive_entry_new();
    if (!entry)
        return fail(ERROR_SYSTEM, "no memory for an archive");
    archive_entry_set_pathname(entry, name);
    archive_entry_set_size(entry, bytes);
    archive_entry_set_mode(entry, AE_IFREG | 0644);
    archive_entry_set_mtime(entry, time(NULL), 0);
    int result = archive_write_header(writer->archive, entry);
    archive_entry_free(entry);
    return check(writer, result == ARCHIVE_OK);
}

Status export_writer_append(ExportWriter *writer, const void *data, int64_t bytes) {
    XXH3_64bits_update(writer->checksum, data, (size_t)bytes);
    if (!writer->archive || bytes == 0)
        return file_append(&writer->file, data, bytes);
    return check(writer, archive_write_data(writer->archive, data, (size_t)bytes) == bytes);
}

Status export_writer_put(ExportWriter *writer, const char *name, const void *data, int64_t bytes) {
    TRY(export_writer_add(writer, name, bytes));
    return export_writer_append(writer, data, bytes);
}

Status export_writer_put_json(ExportWriter *writer, const char *name, json_t *value) {
    char *text = json_print(value);
    json_decref(value);
    Status status = export_writer_put(writer, name, text, (int64_t)strlen(text));
    free(text);
    return status;
}

Status export_writer_finish(ExportWriter *writer) {
    note_file(writer);
    if (writer->archive)
        TRY(check(writer, archive_write_close(writer->archive) == ARCHIVE_OK));
    return writer->archive && writer->file.remote ? OK : file_finish(&writer->file);
}

Status export_writer_commit_archive(ExportWriter *writer) {
    return writer->file.remote
               ? file_finish(&writer->file)
               : path_commit(export_writer_archive(writer).text, writer->draft.target.text);
}

void export_writer_close(ExportWriter *writer) {
    /* First, so that libarchive cannot pad an unfinished file to its full size. */
    file_close(&writer->file);
    archive_write_free(writer->archive);
    draft_close(&writer->draft, false);
    json_decref(writer->files);
    XXH3_freeState(writer->checksum);
    *writer = (ExportWriter){0};
}

typedef struct {
    File file;
    int64_t offset;
    char *block;
} ArchiveInput;

static la_ssize_t read_block(struct archive *archive, void *context, const void **data) {
    (void)archive;
    ArchiveInput *input = context;
    int64_t bytes = min64(file_block_bytes(&input->file), input->file.bytes - input->offset);
    *data = input->block;
    input->offset += bytes;
    return file_read(&input->file, input->offset - bytes, input->block, bytes) == OK ? bytes : -1;
}

/* NULL if it cannot be read. Close it even then. */
static struct archive *read_archive(const char *path, ArchiveInput *input) {
    *input = (ArchiveInput){0};
    struct archive *archive = file_open(path, &input->file) == OK ? archive_read_new() : NULL;
    if (!archive)
        return NULL;
    input->block = NEW(char, file_block_bytes(&input->file));
    archive_read_support_format_tar(archive);
    archive_read_support_format_zip(archive);
    archive_read_support_filter_gzip(archive);
    archive_read_support_filter_zstd(archive);
    archive_read_support_filter_xz(archive);
    if (archive_read_open(archive, input, NULL, read_block, NULL) == ARCHIVE_OK)
        return archive;
    archive_read_free(archive);
    return NULL;
}

static void close_archive(struct archive *archive, ArchiveInput *input) {
    archive_read_free(archive);
    file_close(&input->file);
    free(input->block);
}

/* NULL after the last. */
static const char *next_name(struct archive *archive) {
    struct archive_entry *entry;
    return archive && archive_read_next_header(archive, &entry) == ARCHIVE_OK
               ? archive_entry_pathname(entry)
               : NULL;
}

bool export_writer_peek(const char *path, const char *name, char *text, int64_t capacity) {
    ArchiveInput input;
    struct archive *archive = read_archive(path, &input);
    const char *first = next_name(archive);
    la_ssize_t bytes = first && strcmp(first, name) == 0
                           ? archive_read_data(archive, text, (size_t)capacity - 1)
                           : -1;
    close_archive(archive, &input);
    text[max64(bytes, 0)] = '\0';
    return bytes >= 0;
}

json_t *export_writer_inventory(const char *path) {
    ArchiveInput input;
    struct archive *archive = read_archive(path, &input);
    json_t *files = json_object();
    XXH3_state_t *checksum = XXH3_createState();
    char *block = NEW(char, BLOCK_BYTES);
    for (const char *name; checksum && (name = next_name(archive));) {
        la_ssize_t bytes;
        XXH3_64bits_reset(checksum);
        while ((bytes = archive_read_data(archive, block, BLOCK_BYTES)) > 0)
            XXH3_64bits_update(checksum, block, (size_t)bytes);
        json_object_set_new_nocheck(
            files, name, bytes == 0 ? json_hex(XXH3_64bits_digest(checksum)) : json_null());
    }
    free(block);
    XXH3_freeState(checksum);
    close_archive(archive, &input);
    return files;
}
