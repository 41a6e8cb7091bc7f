/* Notices that a file is no longer what it was: cut, grown, rewritten, replaced or deleted.
 *
 * A reader checks after it has read, and before it uses what it read. While the file's stamp stays,
 * that is one system call. Once the stamp moves, the content decides, as far as it was hashed:
 *   - another size is always a change;
 *   - a file that was hashed whole has changed only if its hash has, so it may be touched;
 *   - of a larger one only samples were hashed, so another time of modification is a change too.
 */
#pragma once

#include "base/file.h"

/* What a reader of many files may spend on hashing them all. */
enum { WATCH_HASHED_BYTES = 16 << 20 };

typedef struct {
    char *path;
    FileStamp stamp;
    int64_t allowance; /* the most bytes to hash */
    uint64_t hash;
} FileWatch;

/* End it even if this fails. */
Status file_watch_begin(const char *path, int64_t allowance, FileWatch *watch);
/* Does nothing to one that is zeroed. */
void file_watch_end(FileWatch *watch);

/* Fails, naming the file, if it has changed. One that is as it was may have been otherwise for a
 * while, as when it is copied over: then `disturbed` is set, and what was read since the last check
 * must be read again. For a reader that cannot, NULL makes a new time of modification a change. */
Status file_watch_check(FileWatch *watch, bool *disturbed);
