#include "engine/telemetry/journal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"

/* Beyond this, new records are dropped: a disk may stay full for days. */
static const int64_t MAX_BACKLOG_BYTES = 8 * MIB;

Status journal_open(Journal *journal, const char *path) {
    int descriptor = open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return fail_errno(ERROR_SYSTEM, "cannot open %s", path);
    *journal = (Journal){
        .file = {descriptor, lseek(descriptor, 0, SEEK_END), .path = memory_format("%s", path)}};
    return OK;
}

/* Takes back what a failed write left. */
static bool append(Journal *journal, const void *data, int64_t bytes) {
    int64_t before = journal->file.bytes;
    if (file_append(&journal->file, data, bytes) == OK)
        return true;
    bool is_news = journal->backlog_bytes == 0;
    if (is_news)
        log_warning("%s; training goes on", error_message());
    journal->file.bytes = before;
    if (ftruncate(journal->file.descriptor, before) != 0 && is_news)
        log_warning("%s may have half a record", journal->file.path);
    return false;
}

void journal_flush(Journal *journal) {
    if (journal->backlog_bytes > 0 && append(journal, journal->backlog, journal->backlog_bytes))
        journal->backlog_bytes = 0;
}

void journal_add(Journal *journal, const void *data, int64_t bytes) {
    journal_flush(journal);
    if (!journal->file.path || (journal->backlog_bytes == 0 && append(journal, data, bytes)) ||
        journal->backlog_bytes + bytes > MAX_BACKLOG_BYTES)
        return;
    journal->backlog = memory_resize(journal->backlog, journal->backlog_bytes + bytes, 1);
    memcpy(journal->backlog + journal->backlog_bytes, data, (size_t)bytes);
    journal->backlog_bytes += bytes;
}

void journal_close(Journal *journal) {
    journal_flush(journal);
    file_close(&journal->file);
    free(journal->backlog);
    *journal = (Journal){0};
}
