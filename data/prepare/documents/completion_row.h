/* Rows whose prompt and answers are plain strings, which are joined as they are. */
#pragma once

#include "data/prepare/documents/row_reader.h"

/* Each adds ids and masks to the batch, and leaves the last document to be ended. */
Status completion_row_read(RowReader *reader, const Value *row, Value prompt, Value completion);
/* `answers` are the chosen and the rejected. Where `prompt` is not a string, it is what both of
 * them begin with. */
Status completion_row_read_pair(RowReader *reader, const Value *row, Value prompt,
                                const Value answers[PAIR_SIDES]);
