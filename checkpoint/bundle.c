#include "checkpoint/bundle.h"

#include <archive.h>
#include <archive_entry.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/numbers.h"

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

const char *bundle_suffix(const char *target) {
    return kind_of(target) ? target + strlen(target) - strlen(kind_of(target)->suffix) : "";
}

static Path archive_path(const Bundle *bundle) {
    return path_join(bundle->draft.partial.text, "archive");
}

static la_ssize_t write_block(struct archive *archive, void *context, const void *data,
                              size_t bytes) {
    Bundle *bundle = context;
    if (bundle->file.path)
        failure_keep(&bundle->write_failure, file_append(&bundle->file, data, (int64_t)bytes));
    if (bundle->file.path && bundle->write_failure.status == OK)
        return (la_ssize_t)bytes;
    archive_set_error(archive, EIO, "the write failed");
    return -1;
}

static Status check(const Bundle *bundle, bool worked) {
    TRY(failure_raise(&bundle->write_failure));
    if (worked)
        return OK;
    const char *reason = archive_error_string(bundle->archive);
    return fail(ERROR_SYSTEM, "cannot write %s: %s", bundle->draft.target.text,
                reason ? reason : "libarchive gave no reason");
}

static Status open_archive(Bundle *bundle, const struct ArchiveKind *kind) {
    TRY(file_create(archive_path(bundle).text, &bundle->file));
    struct archive *archive = bundle->archive = archive_write_new();
    if (!archive)
        return fail(ERROR_SYSTEM, "no memory for an archive");
    return check(bundle,
                 kind->format(archive) == ARCHIVE_OK && kind->filter(archive) == ARCHIVE_OK &&
                     archive_write_set_options(archive, kind->options) == ARCHIVE_OK &&
                     archive_write_set_bytes_per_block(archive, BLOCK_BYTES) == ARCHIVE_OK &&
                     archive_write_set_bytes_in_last_block(archive, 1) == ARCHIVE_OK &&
                     archive_write_open(archive, bundle, NULL, write_block, NULL) == ARCHIVE_OK);
}

/* Takes the lock on a folder, if there is one. */
static Status lock(const char *folder, const char *target, int *descriptor) {
    *descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*descriptor < 0 || file_lock(*descriptor, true) != LOCK_BUSY)
        return OK;
    close(*descriptor);
    *descriptor = -1;
    return fail(ERROR_INPUT, "another process is writing %s; wait for it, or give another name",
                target);
}

Status bundle_open(const char *target, Bundle *bundle) {
    *bundle = (Bundle){.lock = -1};
    int earlier;
    Draft draft;
    TRY(lock(draft_partial_path(target).text, target, &earlier));
    Status status = draft_begin(target, &draft);
    if (earlier >= 0)
        close(earlier);
    TRY(status);
    TRY(lock(draft.partial.text, target, &bundle->lock));
    bundle->draft = draft;
    return kind_of(target) ? open_archive(bundle, kind_of(target)) : OK;
}

Status bundle_add(Bundle *bundle, const char *name, int64_t bytes) {
    if (!bundle->archive) {
        Path path = path_join(bundle->draft.partial.text, name);
        if (bundle->file.path)
            TRY(file_finish(&bundle->file));
        if (!strchr(name, '/'))
            return file_create(path.text, &bundle->file);
        TRY(folder_create(path_parent(path.text).text));
        TRY(file_create(path.text, &bundle->file));
        return folder_sync(path_parent(path.text).text);
    }
    struct archive_entry *entry = archive_entry_new();
    if (!entry)
        return fail(ERROR_SYSTEM, "no memory for an archive");
    archive_entry_set_pathname(entry, name);
    archive_entry_set_size(entry, bytes);
    archive_entry_set_mode(entry, AE_IFREG | 0644);
    archive_entry_set_mtime(entry, time(NULL), 0);
    int result = archive_write_header(bundle->archive, entry);
    archive_entry_free(entry);
    return check(bundle, result == ARCHIVE_OK);
}

Status bundle_append(Bundle *bundle, const void *data, int64_t bytes) {
    if (!bundle->archive || bytes == 0)
        return file_append(&bundle->file, data, bytes);
    return check(bundle, archive_write_data(bundle->archive, data, (size_t)bytes) == bytes);
}

Status bundle_put(Bundle *bundle, const char *name, const void *data, int64_t bytes) {
    TRY(bundle_add(bundle, name, bytes));
    return bundle_append(bundle, data, bytes);
}

Status bundle_put_json(Bundle *bundle, const char *name, json_t *value) {
    char *text = json_print(value);
    json_decref(value);
    Status status = bundle_put(bundle, name, text, (int64_t)strlen(text));
    free(text);
    return status;
}

Status bundle_publish(Bundle *bundle) {
    if (bundle->archive)
        TRY(check(bundle, archive_write_close(bundle->archive) == ARCHIVE_OK));
    TRY(file_finish(&bundle->file));
    if (bundle->archive)
        return path_commit(archive_path(bundle).text, bundle->draft.target.text);
    TRY(draft_publish(&bundle->draft));
    bundle->draft.partial.text[0] = '\0';
    return OK;
}

void bundle_close(Bundle *bundle) {
    if (!bundle->draft.target.text[0])
        return;
    /* First, so that libarchive cannot pad an unfinished file to its full size. */
    file_close(&bundle->file);
    archive_write_free(bundle->archive);
    draft_discard(&bundle->draft);
    if (bundle->lock >= 0)
        close(bundle->lock);
    *bundle = (Bundle){0};
}

bool bundle_peek(const char *path, const char *name, char *text, int64_t capacity) {
    File file;
    if (file_open(path, &file) != OK)
        return false;
    struct archive *archive = archive_read_new();
    struct archive_entry *entry;
    la_ssize_t bytes = -1;
    if (archive) {
        archive_read_support_format_tar(archive);
        archive_read_support_format_zip(archive);
        archive_read_support_filter_gzip(archive);
        archive_read_support_filter_zstd(archive);
        archive_read_support_filter_xz(archive);
        if (archive_read_open_fd(archive, file.descriptor, BLOCK_BYTES) == ARCHIVE_OK &&
            archive_read_next_header(archive, &entry) == ARCHIVE_OK &&
            archive_entry_pathname(entry) && strcmp(archive_entry_pathname(entry), name) == 0)
            bytes = archive_read_data(archive, text, (size_t)capacity - 1);
    }
    archive_read_free(archive);
    file_close(&file);
    text[max64(bytes, 0)] = '\0';
    return bytes >= 0;
}
