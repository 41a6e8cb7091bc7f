/* The file that a batch is from, and the refusals of its text that name a line of it. */
#pragma once

#include "base/path.h"

#define FILLED_WITH_NULS "is filled with NUL bytes, as a failed copy leaves a file; copy it again"

typedef struct {
    Path name;            /* of the file, or of the archive and its member */
    const char *unit;     /* "line" or "row" */
    const char *encoding; /* as it was stored */
    bool typed;           /* a table, in which a key has the same type in every row */
} Source;

int64_t count_lines(const char *text, int64_t bytes);
/* Refuses text that is not UTF-8, by its line. */
Status source_check_text(const Source *source, const char *text, int64_t bytes, int64_t first_line);
/* Refuses a run of NUL bytes, which no text has, by its line. */
Status source_check_no_nuls(const Source *source, const char *text, int64_t bytes,
                            int64_t first_line);
