/* Files, read and written in full or not at all, with errors that name them. A file that cannot be
 * opened for reading, or that ends early, is the user's input at fault. A path may be a bucket's
 * URL, as base/remote.h describes. */
#pragma once

#include "base/path.h"

/* What the file system says of a file. Times are in nanoseconds. */
typedef struct {
    int64_t inode, bytes;
    int64_t modified; /* its content, or by a touch */
    int64_t changed;  /* anything of it, such as its mode or its links */
} FileStamp;

typedef struct {
    int descriptor;
    int64_t bytes;      /* its size when opened; what has been written when created */
    char *path;         /* NULL while closed */
    int64_t passed;     /* where file_write_behind() last acted */
    RemoteFile *remote; /* in a bucket, where there is no descriptor */
    FileStamp stamp;    /* of a local file, when it was opened for reading */
} File;

Status file_open(const char *path, File *file);
Status file_read(const File *file, int64_t offset, void *data, int64_t bytes);
/* How much to read at a time when reading it through: more in a bucket, where each is a request. */
int64_t file_block_bytes(const File *file);

/* Asks a network file system's server, not its cache. False leaves errno set. */
bool file_stamp_read(const char *path, FileStamp *stamp);
bool file_stamps_equal(FileStamp one, FileStamp other);
#define CHANGE_REMEDY "; put it back, or wait until it is complete, and run the command again"
/* Fails, naming the file, if the size or the time of modification differs. */
Status file_refuse_change(const char *path, FileStamp before, FileStamp now);
/* The same for an open local file, since it was opened. Call it after reading. */
Status file_check_unchanged(const File *file);
/* False also where either cannot be read. */
bool files_are_equal(const char *one, const char *other);

Status file_create(const char *path, File *file);
/* Before the first append: the most that will be written, by which an upload sizes its parts. */
void file_expect(File *file, int64_t bytes);
Status file_append(File *file, const void *data, int64_t bytes);
/* Syncs and closes. */
Status file_finish(File *file);

/* For a large file that is written, or read, once. These keep it out of the page cache, whose new
 * pages can cost more than the disk does, and count against a container's memory. Call the first
 * after each append. The second takes a buffer of `bytes` + DIRECT_SLACK, and says where in it the
 * data is. One thread at a time uses the file. */
enum { DIRECT_BLOCK = 4096, DIRECT_SLACK = 3 * DIRECT_BLOCK };
Status file_write_behind(File *file);
Status file_read_direct(const File *file, int64_t offset, int64_t bytes, void *buffer,
                        const void **data);

/* Does nothing to a file that is zeroed or already closed. */
void file_close(File *file);

/* The whole file with a NUL after it, which the caller frees; refuses one over `limit` bytes. */
Status file_load(const char *path, int64_t limit, char **text, int64_t *bytes);
/* Create, append and finish. */
Status file_save(const char *path, const void *data, int64_t bytes);
/* The same under another name, renamed at the end: readers see the old text or the new.
 * It keeps its mode. */
Status file_replace(const char *path, const char *text);

/* Makes a file, and its folder, with what an open one holds from `offset` on, and its mode. */
Status file_copy(const File *from, int64_t offset, const char *path);

typedef enum { LOCK_TAKEN, LOCK_BUSY, LOCK_UNSUPPORTED } LockResult;

/* An advisory lock that goes when the descriptor is closed, or its process dies. Does not wait. */
LockResult file_lock(int descriptor, bool exclusive);
