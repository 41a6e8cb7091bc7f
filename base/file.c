#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/numbers.h"

static Status name_remote(const char *url, File *file) {
    file->descriptor = -1;
    file->path = memory_format("%s", url);
    return OK;
}

enum { BLOCK_BYTES = 1 << 16 };

static int64_t nanoseconds(struct statx_timestamp time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + time.tv_nsec);
}

static bool read_stamp(int descriptor, const char *path, int flags, FileStamp *stamp,
                       bool *regular) {
    struct statx info;
    if (statx(descriptor, path, flags,
              STATX_TYPE | STATX_INO | STATX_SIZE | STATX_MTIME | STATX_CTIME, &info) != 0)
        return false;
    *stamp = (FileStamp){(int64_t)info.stx_ino, (int64_t)info.stx_size, nanoseconds(info.stx_mtime),
                         nanoseconds(info.stx_ctime)};
    *regular = S_ISREG(info.stx_mode);
    return true;
}

bool file_stamp_read(const char *path, FileStamp *stamp) {
    return read_stamp(AT_FDCWD, path, AT_STATX_FORCE_SYNC, stamp, &(bool){0});
}

bool file_stamps_equal(FileStamp one, FileStamp other) {
    return memcmp(&one, &other, sizeof one) == 0;
}

Status file_refuse_change(const char *path, FileStamp before, FileStamp now) {
    if (now.bytes != before.bytes)
        return fail(ERROR_INPUT,
                    "%s changed while it was in use: it had %lld bytes, and has %lld" CHANGE_REMEDY,
                    path, (long long)before.bytes, (long long)now.bytes);
    if (now.modified != before.modified)
        return fail(
            ERROR_INPUT,
            "%s changed while it was in use: it was rewritten, replaced or touched" CHANGE_REMEDY,
            path);
    return OK;
}

Status file_check_unchanged(const File *file) {
    FileStamp now;
    if (file->remote)
        return OK;
    if (!read_stamp(file->descriptor, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, &now, &(bool){0}))
        return fail_errno(ERROR_SYSTEM, "cannot read %s", file->path);
    return file_refuse_change(file->path, file->stamp, now);
}

Status file_open(const char *path, File *file) {
    *file = (File){0};
    if (path_is_url(path)) {
        TRY(remote_store->open(path, &file->remote, &file->bytes));
        return name_remote(path, file);
    }
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not hang us */
    if (descriptor < 0)
        return fail_errno(errno == EMFILE || errno == EIO ? ERROR_SYSTEM : ERROR_INPUT,
                          "cannot open %s", path);
    FileStamp stamp;
    bool regular;
    if (!read_stamp(descriptor, "", AT_EMPTY_PATH, &stamp, &regular) || !regular) {
        close(descriptor);
        return fail(ERROR_INPUT, "%s is not a regular file", path);
    }
    *file = (File){descriptor, stamp.bytes, .path = memory_format("%s", path), .stamp = stamp};
    return OK;
}

Status file_read(const File *file, int64_t offset, void *data, int64_t bytes) {
    if (file->remote)
        return remote_store->read(file->remote, offset, data, bytes);
    for (int64_t done = 0; done < bytes;) {
        ssize_t got =
            pread(file->descriptor, (char *)data + done, (size_t)(bytes - done), offset + done);
        if (got == 0)
            return fail(ERROR_INPUT, "%s is cut short: it ends before byte %lld", file->path,
                        (long long)(offset + bytes));
        if (got < 0 && errno != EINTR)
            return fail_errno(ERROR_SYSTEM, "cannot read %s", file->path);
        done += got > 0 ? got : 0;
    }
    return OK;
}

bool files_are_equal(const char *one, const char *other) {
    File a = {0}, b = {0};
    bool same = file_open(one, &a) == OK && file_open(other, &b) == OK && a.bytes == b.bytes;
    int64_t block = file_block_bytes(&a);
    char *left = NEW(char, block), *right = NEW(char, block);
    for (int64_t at = 0; same && at < a.bytes; at += block) {
        int64_t bytes = min64(block, a.bytes - at);
        same = file_read(&a, at, left, bytes) == OK && file_read(&b, at, right, bytes) == OK &&
               memcmp(left, right, (size_t)bytes) == 0;
    }
    free(left);
    free(right);
    file_close(&a);
    file_close(&b);
    return same;
}

int64_t file_block_bytes(const File *file) {
    return min64(file->bytes + 1, file->remote ? 8 * MIB : MIB);
}

Status file_create(const char *path, File *file) {
    *file = (File){0};
    if (path_is_url(path)) {
        TRY(remote_store->create(path, &file->remote));
        return name_remote(path, file);
    }
    int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return fail_errno(ERROR_SYSTEM, "cannot create %s", path);
    *file = (File){descriptor, .path = memory_format("%s", path)};
    return OK;
}

void file_expect(File *file, int64_t bytes) {
    if (file->remote)
        remote_store->expect(file->remote, bytes);
}

Status file_append(File *file, const void *data, int64_t bytes) {
    if (file->remote)
        TRY(remote_store->append(file->remote, data, bytes));
    for (int64_t done = 0; !file->remote && done < bytes;) {
        ssize_t written =
            write(file->descriptor, (const char *)data + done, (size_t)(bytes - done));
        if (written < 0 && errno != EINTR)
            return fail_errno(ERROR_SYSTEM, "cannot write %s", file->path);
        done += written > 0 ? written : 0;
    }
    file->bytes += bytes;
    return OK;
}

static const int64_t WINDOW_BYTES = 32 * MIB;

/* The kernel reports a failed write once, so fsync() would not repeat what this wait has seen. */
Status file_write_behind(File *file) {
    if (file->remote || file->bytes - file->passed < WINDOW_BYTES / 4)
        return OK;
    sync_file_range(file->descriptor, file->passed, 0, SYNC_FILE_RANGE_WRITE);
    file->passed = file->bytes;
    int64_t old = file->bytes - WINDOW_BYTES;
    if (old <= 0)
        return OK;
    if (sync_file_range(file->descriptor, 0, old, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
        errno != ENOSYS && errno != EINVAL && errno != EPERM)
        return fail_errno(ERROR_SYSTEM, "cannot write %s", file->path);
    posix_fadvise(file->descriptor, 0, old, POSIX_FADV_DONTNEED);
    return OK;
}

/* O_DIRECT wants whole, aligned blocks. Where it is refused or falls short, the plain read does the
 * work, or names the fault. */
Status file_read_direct(const File *file, int64_t offset, int64_t bytes, void *buffer,
                        const void **data) {
    char *aligned = (char *)buffer + -(uintptr_t)buffer % DIRECT_BLOCK;
    int64_t skip = offset % DIRECT_BLOCK;
    *data = aligned + skip;
    if (file->remote || file->bytes <= WINDOW_BYTES)
        return file_read(file, offset, aligned + skip, bytes);
    bool done = fcntl(file->descriptor, F_SETFL, O_DIRECT) == 0 &&
                pread(file->descriptor, aligned, (size_t)round_up(skip + bytes, DIRECT_BLOCK),
                      offset - skip) >= skip + bytes;
    fcntl(file->descriptor, F_SETFL, 0);
    return done ? OK : file_read(file, offset, aligned + skip, bytes);
}

Status file_finish(File *file) {
    if (file->remote) {
        Status uploaded = remote_store->finish(file->remote);
        file_close(file);
        return uploaded;
    }
    Status status = OK;
    if (fsync(file->descriptor) != 0)
        status = fail_errno(ERROR_SYSTEM, "cannot sync %s", file->path);
    if (close(file->descriptor) != 0 && status == OK)
        status = fail_errno(ERROR_SYSTEM, "cannot close %s", file->path);
    free(file->path);
    file->path = NULL;
    return status;
}

void file_close(File *file) {
    if (file->remote)
        remote_store->close(file->remote);
    else if (file->path)
        close(file->descriptor);
    file->remote = NULL;
    free(file->path);
    file->path = NULL;
}

Status file_load(const char *path, int64_t limit, char **text, int64_t *bytes) {
    File file;
    TRY(file_open(path, &file));
    Status status = OK;
    char *data = NULL;
    if (file.bytes > limit)
        TRY_OR_DONE(fail(ERROR_INPUT, "%s has %lld bytes; a file of this kind has at most %lld",
                         path, (long long)file.bytes, (long long)limit));
    const char *outer = memory_note_reading(path);
    data = NEW(char, file.bytes + 1);
    memory_note_reading(outer);
    TRY_OR_DONE(file_read(&file, 0, data, file.bytes));
    *bytes = file.bytes;
    *text = data;
    data = NULL;
done:
    free(data);
    file_close(&file);
    return status;
}

Status file_save(const char *path, const void *data, int64_t bytes) {
    File file;
    TRY(file_create(path, &file));
    Status status = file_append(&file, data, bytes);
    if (status == OK)
        status = file_finish(&file);
    file_close(&file);
    return status;
}

Status file_replace(const char *path, const char *text) {
    if (path_is_url(path))
        return file_save(path, text, (int64_t)strlen(text));
    Path partial = path_format("%s/.%s.partial", path_parent(path).text, path_name(path).text);
    struct stat old;
    Status status = file_save(partial.text, text, (int64_t)strlen(text));
    if (status == OK && stat(path, &old) == 0)
        chmod(partial.text, old.st_mode & ACCESSPERMS);
    if (status == OK)
        status = path_commit(partial.text, path);
    if (status != OK)
        unlink(partial.text);
    return status;
}

Status file_copy(const File *from, int64_t offset, const char *path) {
    Path folder = path_parent(path);
    File file;
    TRY(folder_create(folder.text));
    TRY(file_create(path, &file));
    struct stat source;
    if (fstat(from->descriptor, &source) == 0)
        fchmod(file.descriptor, source.st_mode & ACCESSPERMS);
    Status status = OK;
    char *block = NEW(char, BLOCK_BYTES);
    for (; offset < from->bytes; offset += BLOCK_BYTES) {
        int64_t bytes = min64(BLOCK_BYTES, from->bytes - offset);
        TRY_OR_DONE(file_read(from, offset, block, bytes));
        TRY_OR_DONE(file_append(&file, block, bytes));
    }
    TRY_OR_DONE(file_finish(&file));
    status = folder_sync(folder.text);
done:
    free(block);
    file_close(&file);
    if (status != OK)
        unlink(path);
    return status;
}

LockResult file_lock(int descriptor, bool exclusive) {
    if (flock(descriptor, (exclusive ? LOCK_EX : LOCK_SH) | LOCK_NB) == 0)
        return LOCK_TAKEN;
    return errno == EWOULDBLOCK ? LOCK_BUSY : LOCK_UNSUPPORTED;
}
