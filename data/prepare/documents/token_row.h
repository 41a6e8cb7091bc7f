/* Rows that are already tokens. They are taken as they are: nothing is added to them. */
#pragma once

#include "data/prepare/documents/row_reader.h"

/* Adds the ids in `field` to the batch, with their mask if the row has one. */
Status token_row_read(RowReader *reader, const Value *row, const char *field);
