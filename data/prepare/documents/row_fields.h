/* A row's fields. One that changes what the row means is honoured or refused, and the rest are
 * noted as not used. */
#pragma once

#include "data/prepare/documents/row_reader.h"

/* A field of the row, from the column that is mapped to it. */
Value row_peek(const RowReader *reader, const Value *row, const char *name);
/* The same, which then counts as used. `name` must outlive the row. */
Value row_use(RowReader *reader, const Value *row, const char *name);
/* The value, for a shell, of the --column that reads as `field` what is now read as `name`. */
Path row_mapping_quoted(const RowReader *reader, const Value *row, const char *field,
                        const char *name);

/* After a row's content has been read: sets `unwanted` if a field says not to train on it, and
 * refuses an example with a field that cannot be honoured. */
Status row_fields_apply(RowReader *reader, const Value *row);
/* For a weight that is neither 0 nor 1. */
Status refuse_weight(const char *field);
/* The system prompt that the row gives beside its messages; absent if there is none. */
Status row_system_prompt(RowReader *reader, const Value *row, Value *prompt);

/* Adds the row's fields that were not used to the batch's. */
void row_fields_note_unused(RowReader *reader, const Value *row);
/* Adds a name unless it is there, or there are many. */
void unused_fields_add(Names *unused, const char *name);
