/* prepare's progress bar. Away from a terminal it is a line now and then. */
#pragma once

#include "base/path.h"

typedef struct {
    int64_t total;  /* bytes of input as it is stored; 0 if some comes from a pipe */
    int64_t done;   /* those of the files that are finished */
    int descriptor; /* of the file in hand, or -1 */
    int64_t first_bytes, first_tokens;
    double begun, next, interval;
} Meter;

/* The work begins at the file `first`, with `tokens` written. */
Meter meter_begin(const Names *files, int64_t first, int64_t tokens);
void meter_end_file(Meter *meter);
void meter_show(Meter *meter, int64_t documents, int64_t tokens);
