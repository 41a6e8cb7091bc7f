/* One object that holds the rows, as in {"version": 1, "data": [{"text": ...}, ...]}. */
#pragma once

#include "data/corpus/json/columns.h"

typedef struct {
    const char *list;  /* the field that holds the rows; NULL if this is a row itself */
    const char *field; /* what --field is to those rows */
} Wrapped;

/* The names last as long as `columns` and `row` do. */
Status row_wrapper_find(const Value *row, const Columns *columns, Wrapped *wrapped);
