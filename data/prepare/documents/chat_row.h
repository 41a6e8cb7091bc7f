/* Rows that are conversations. Each adds the ids and the masks of its examples to the batch, and
 * leaves the last one to be ended. */
#pragma once

#include "data/prepare/documents/row_reader.h"

/* `field` holds the messages, or those that follow `prompt`, which may be NULL. Only its answers
 * are trained on. With a prompt, either may be a string. */
Status chat_row_read(RowReader *reader, const Value *row, const char *prompt, const char *field);
/* An instruction, perhaps with an input and a history, and its output. */
Status chat_row_read_alpaca(RowReader *reader, const Value *row);
