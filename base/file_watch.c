#include "base/file_watch.h"

#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/numbers.h"

enum { BLOCK_BYTES = 1 << 15, SAMPLE_BYTES = 4096, MAX_SAMPLES = 16 };

static Status hash_range(const File *file, int64_t first, int64_t end, uint64_t *hash) {
    char block[BLOCK_BYTES];
    for (int64_t at = first; at < end; at += BLOCK_BYTES) {
        int64_t bytes = min64(BLOCK_BYTES, end - at);
        TRY(file_read(file, at, block, bytes));
        *hash = XXH3_64bits_withSeed(block, (size_t)bytes, *hash);
    }
    return OK;
}

/* A sample is from the middle of its part of the file. */
static Status hash_content(const File *file, int64_t allowance, uint64_t *hash) {
    *hash = 0;
    if (file->bytes <= allowance)
        return hash_range(file, 0, file->bytes, hash);
    int64_t samples = min64(MAX_SAMPLES, allowance / SAMPLE_BYTES), part = file->bytes / samples;
    for (int64_t i = 0; i < samples; i++) {
        int64_t first = i * part + (part - SAMPLE_BYTES) / 2;
        TRY(hash_range(file, first, first + SAMPLE_BYTES, hash));
    }
    return OK;
}

static Status look_at(const char *path, int64_t allowance, FileStamp *stamp, uint64_t *hash) {
    File file;
    TRY(file_open(path, &file));
    *stamp = file.stamp;
    Status status = hash_content(&file, allowance, hash);
    file_close(&file);
    return status;
}

Status file_watch_begin(const char *path, int64_t allowance, FileWatch *watch) {
    *watch =
        (FileWatch){.path = memory_format("%s", path), .allowance = max64(allowance, SAMPLE_BYTES)};
    return look_at(path, watch->allowance, &watch->stamp, &watch->hash);
}

void file_watch_end(FileWatch *watch) {
    free(watch->path);
    *watch = (FileWatch){0};
}

Status file_watch_check(FileWatch *watch, bool *disturbed) {
    FileStamp now;
    if (!file_stamp_read(watch->path, &now))
        return errno == ENOENT
                   ? fail(ERROR_INPUT, "%s was deleted or moved while it was in use" CHANGE_REMEDY,
                          watch->path)
                   : fail_errno(ERROR_SYSTEM, "cannot read %s", watch->path);
    if (file_stamps_equal(now, watch->stamp))
        return OK;
    FileStamp expected = watch->stamp;
    if (disturbed && expected.bytes <= watch->allowance)
        expected.modified = now.modified;
    TRY(file_refuse_change(watch->path, expected, now));
    uint64_t hash;
    TRY(look_at(watch->path, watch->allowance, &(FileStamp){0}, &hash));
    if (hash != watch->hash)
        return fail(ERROR_INPUT,
                    "%s changed while it was in use: it has other content" CHANGE_REMEDY,
                    watch->path);
    watch->stamp = now;
    if (disturbed)
        *disturbed = true;
    return OK;
}
