/* A trace in the JSON format that Perfetto opens: a process for each rank, and a thread for each
 * stream. Every rank writes a hidden part as it goes, and one joins the parts. */
#pragma once

#include <stdio.h>

#include "base/path.h"
#include "kernels/span.h"

/* The row that shows when the host queued the work. The others are streams. */
enum { TRACE_HOST = STREAM_COUNT };

typedef struct {
    FILE *part;
    int rank;
    Failure failure; /* the first, which trace_close() returns */
} Trace;

typedef struct {
    char text[48];
} Label;

Label trace_label(const WorkSpan *span);

void trace_open(Trace *trace, const char *folder, int rank);
/* Times are in seconds. */
void trace_add(Trace *trace, int row, const WorkSpan *span, double began, double ended);
Status trace_close(Trace *trace);

/* Makes the file `name` from the closed parts. */
Status trace_join(const char *folder, int ranks, const char *name);
void trace_remove_parts(const char *folder, int ranks);
