/* Rows of messages. */
#pragma once

#include "data/prepare/documents/row_reader.h"

/* Adds the conversation's ids and mask to the batch. `prompt` may be NULL; only the answers in
 * `field` are trained on. */
Status chat_row_read(RowReader *reader, const Value *row, const char *prompt, const char *field);
