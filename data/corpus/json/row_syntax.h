/* A row's JSON as a value, or else the line and the cause of its fault. */
#pragma once

#include "data/corpus/batches/batch.h"
#include "data/corpus/json/json_row.h"

/* The row must be an object. Its text in the batch may be changed, as json_repair.h says.
 * `half_pairs` tells whether it had halves of surrogate pairs; if that is NULL, they are refused.
 */
Status row_syntax_parse(RowParser *parser, Batch *batch, const RowSpan *span, bool *half_pairs,
                        Value *row);
