/* A cell, which is text, as the JSON that its column's field wants. */
#pragma once

#include "data/corpus/csv/records.h"
#include "data/corpus/json/columns.h"

typedef enum {
    CELL_DOCUMENT, /* text, which may be empty */
    CELL_TEXT,     /* from here on an empty cell is null */
    CELL_PROMPT,   /* text, or a list of messages */
    CELL_ANSWER,   /* text, or the assistant's message, or a list that begins with one */
    CELL_PAIRED,   /* text, or a message, or a list of them */
    CELL_CONTENT,  /* text, which may be empty, or a list of messages or of ids */
    CELL_VALUE, /* any JSON or Python literal; what is none stays text, for its field to refuse */
} CellKind;

CellKind cell_kind(const Columns *columns, const char *column);

/* Adds the JSON to `row`. */
Status cell_write(Cell cell, CellKind kind, RowParser *parser, Text *row);
void cell_write_string(Cell cell, Text *row);
