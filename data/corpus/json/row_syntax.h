/* A row's JSON as a value, or else the line and the cause of its fault. */
#pragma once

#include "data/corpus/batches/batch.h"
#include "data/corpus/json/json_row.h"

typedef struct {
    bool half_pairs, numbers;
} Repairs;

/* The row must be an object. Its text in the batch may be changed, as json_repair.h says, and
 * `repairs` tells how. Without `repairs_pairs`, halves of surrogate pairs are refused. */
Status row_syntax_parse(RowParser *parser, Batch *batch, const RowSpan *span, bool repairs_pairs,
                        Repairs *repairs, Value *row);
