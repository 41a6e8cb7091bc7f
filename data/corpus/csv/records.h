/* The records of a CSV or TSV file, one at a time, through libcsv. A record ends at CR, LF or both,
 * and a line break within a cell becomes LF. */
#pragma once

#include <csv.h>

#include "base/buffers.h"
#include "data/corpus/streams/stream.h"

typedef struct {
    char delimiter;
    bool padded; /* spaces around a cell are no part of it, unless they are within its quotes */
} Dialect;

typedef struct {
    const char *text; /* perhaps with NULs in it */
    int64_t bytes;
} Cell;

typedef struct {
    int64_t row;   /* of the record in hand, from 1, as a spreadsheet numbers it */
    int64_t count; /* of its cells; 0 for an empty line */

    Stream *stream;
    struct csv_parser parser;
    Text text;
    int64_t *ends, capacity;
    bool complete, after_return;
} Records;

void records_open(Stream *stream, Dialect dialect, Records *records);
void records_close(Records *records);

/* Sets `found` unless the stream has ended. Nothing can be read after a failure. */
Status records_next(Records *records, bool *found);
/* It lasts until the next record. */
Cell records_cell(const Records *records, int64_t index);
/* The cells that hold more than spaces. */
int64_t records_count_filled(const Records *records);

Cell cell_trimmed(Cell cell);
