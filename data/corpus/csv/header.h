/* The row of a CSV or TSV file that names its columns, which also tells its delimiter. */
#pragma once

#include "data/corpus/csv/records.h"
#include "data/corpus/json/columns.h"

typedef struct {
    Dialect dialect;
    int64_t row;
    Names names;      /* as header_name() gives them */
    bool has_content; /* one of them says what a row is */
} Header;

/* Looks into the stream, and takes nothing from it. The header is the first row with a column of
 * content, below any narrower rows of titles, or else the first row. One of a single column
 * has commas for its delimiter, unless `tabs_first`. Free its names. */
Header header_find(Stream *stream, const Columns *columns, bool tabs_first);

/* Without the spaces around it, and spelt as the field or the flag that it matches in any case. */
Path header_name(Cell cell, const Columns *columns);
