#include "data/corpus/streams/container.h"

#include <archive.h>
#include <archive_entry.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

enum { TAR_BLOCK = 512, READ_BYTES = 1 << 16 };

static la_ssize_t read_packed(struct archive *archive, void *context, const void **data) {
    (void)archive;
    Container *container = context;
    Stream *packed = container->packed;
    if (!stream_fill(packed, 1))
        return packed->failure.status == OK ? 0 : -1;
    int64_t bytes = packed->bytes;
    *data = packed->data;
    container->given += bytes;
    container->padded = packed->data[bytes - 1] == 0;
    stream_take(packed, bytes);
    return bytes;
}

static Status damaged(Container *container, int64_t result, const char *reason) {
    container->broken = result == ARCHIVE_FATAL;
    if (container->broken)
        TRY(stream_status(container->packed));
    if (archive_errno(container->archive) == ENOMEM)
        return fail(ERROR_SYSTEM, "out of host memory for the %s data", container->format);
    if (!reason)
        reason = archive_error_string(container->archive);
    if (archive_format(container->archive) &&
        archive_read_has_encrypted_entries(container->archive) > 0)
        return fail(ERROR_INPUT, "the archive is encrypted; unpack it first");
    if (reason && strstr(reason, "Unsupported ZIP compression"))
        return fail(ERROR_INPUT, "libarchive cannot read it (%s); unpack it first", reason);
    return fail(ERROR_INPUT, "the %s data is cut short or damaged (%s)", container->format,
                reason ? reason : "libarchive gave no reason");
}

/* A zip file is read by its index where that can be reached, which also shows that it is whole. */
Status container_open(ContainerKind kind, const char *format, Stream *packed, int descriptor,
                      Container *container) {
    struct archive *archive = archive_read_new();
    *container = (Container){.kind = kind,
                             .format = format,
                             .packed = packed,
                             .archive = archive,
                             .locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", 0)};
    if (!archive)
        return fail(ERROR_SYSTEM, "cannot start libarchive");
    bool indexed = kind == CONTAINER_ZIP && descriptor >= 0 && lseek(descriptor, 0, SEEK_SET) == 0;
    if (kind == CONTAINER_COMPRESSED) {
        archive_read_support_filter_xz(archive);
        archive_read_support_filter_bzip2(archive);
        archive_read_support_filter_lz4(archive);
        archive_read_support_format_raw(archive);
        archive_read_support_format_empty(archive);
    } else if (kind == CONTAINER_TAR) {
        archive_read_support_format_tar(archive);
        archive_read_set_format_option(archive, "tar", "read_concatenated_archives", "1");
    } else if (indexed) {
        archive_read_support_format_zip_seekable(archive);
    } else {
        archive_read_support_format_zip_streamable(archive);
    }
    int result = indexed ? archive_read_open_fd(archive, descriptor, READ_BYTES)
                         : archive_read_open(archive, container, NULL, read_packed, NULL);
    if (result != ARCHIVE_OK)
        return damaged(container, ARCHIVE_FATAL, indexed ? "it has no index at its end" : NULL);
    if (kind == CONTAINER_COMPRESSED && archive_filter_count(archive) < 2)
        return damaged(container, ARCHIVE_FATAL, "its header is incomplete");
    return OK;
}

void container_close(Container *container) {
    archive_read_free(container->archive);
    if (container->locale)
        freelocale(container->locale);
}

/* libarchive takes a tar file that stops between two members for a whole one. What follows the end
 * is read too, because a compressed stream has its checksum there. */
static Status check_end(Container *container) {
    struct archive *archive = container->archive;
    if (container->kind == CONTAINER_TAR &&
        archive_filter_bytes(archive, 0) - archive_read_header_position(archive) < TAR_BLOCK)
        return damaged(container, ARCHIVE_FATAL, "it has no end mark");
    while (stream_fill(container->packed, 1))
        stream_take(container->packed, container->packed->bytes);
    return stream_status(container->packed);
}

Status container_next(Container *container, const char **name) {
    for (*name = NULL; !*name;) {
        struct archive_entry *entry;
        /* In the C locale, names with accents would be lost. */
        locale_t before = uselocale(container->locale);
        int result = archive_read_next_header(container->archive, &entry);
        bool found = result == ARCHIVE_OK || result == ARCHIVE_WARN;
        if (found && archive_entry_filetype(entry) == AE_IFREG)
            *name = archive_entry_pathname(entry) ? archive_entry_pathname(entry) : "?";
        uselocale(before);
        if (result == ARCHIVE_EOF)
            return check_end(container);
        if (!found)
            return damaged(container, ARCHIVE_FATAL, NULL);
    }
    return OK;
}

Status container_pull(void *context, char *data, int64_t room, int64_t *got) {
    Container *container = context;
    la_ssize_t result = archive_read_data(container->archive, data, (size_t)room);
    if (result < 0)
        return damaged(container, result, NULL);
    /* The bzip2 filter stops without a word at a member whose header is cut or damaged. */
    if (result == 0 && container->kind == CONTAINER_COMPRESSED && !container->padded &&
        archive_filter_bytes(container->archive, -1) < container->given)
        return damaged(container, ARCHIVE_FATAL, "something else follows its last member");
    *got = result;
    return OK;
}
