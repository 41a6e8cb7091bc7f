/* Where the documents begin in a row of tokens that another tool has packed. */
#pragma once

#include "data/prepare/documents/row_reader.h"

/* Sets `starts` where a document begins. `kept` is false for padding. Both are [count]. */
Status token_bounds_find(RowReader *reader, const Value *row, const Ids *attention_mask,
                         const bool *kept, int64_t count, bool *starts);
