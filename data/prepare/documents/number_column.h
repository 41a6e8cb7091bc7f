/* A field of a row that is a list of whole numbers: ids, labels, a mask or lengths. */
#pragma once

#include "base/buffers.h"
#include "data/corpus/json/json_row.h"

/* Set `field` and the two switches, and zero the rest. */
typedef struct {
    const char *field;
    bool is_mask;
    bool may_count; /* a mask may number a packed row's documents: 1, 1, 2, 2, 0 */
    int64_t highest;
    Ids values;
} NumberColumn;

/* Leaves `values.items` NULL if `list` is absent or null; free them even if this fails. `count` is
 * how many there must be, or -1 for any number. */
Status number_column_read(const Value *list, int64_t count, NumberColumn *column);
