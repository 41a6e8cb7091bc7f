/* A file of records that only grows, and whose troubles never end a run. What the disk refuses gets
 * one warning, and is written, whole and in order, once there is room again. */
#pragma once

#include "base/file.h"

typedef struct {
    File file;
    char *backlog;
    int64_t backlog_bytes;
} Journal;

/* Makes the file if it is not there. */
Status journal_open(Journal *journal, const char *path);

/* These do nothing to a journal that is zeroed, or did not open. */
void journal_add(Journal *journal, const void *data, int64_t bytes);
/* Tries the backlog again. */
void journal_flush(Journal *journal);
void journal_close(Journal *journal);
