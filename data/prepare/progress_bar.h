/* How far prepare has come. Away from a terminal it is a line now and then. */
#pragma once

#include "base/path.h"

typedef struct {
    int64_t total;  /* bytes of input as it is stored; 0 if some comes from a pipe */
    int64_t done;   /* those of the files that are finished */
    int descriptor; /* of the file in hand, or -1 */
    int64_t first_bytes, first_tokens;
    double begun, next, interval;
} ProgressBar;

/* The work begins at the file `first`, with `tokens` written. */
ProgressBar progress_bar_begin(const Names *files, int64_t first, int64_t tokens);
void progress_bar_end_file(ProgressBar *bar);
void progress_bar_show(ProgressBar *bar, int64_t documents, int64_t tokens);
