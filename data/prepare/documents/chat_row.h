/* Rows that are conversations. Each adds the ids and the masks of its examples to the batch, and
 * leaves the last one to be ended. */
#pragma once

#include "data/prepare/documents/row_reader.h"

/* `field` holds the messages, or those that follow `prompt`, which may be NULL. Only its answers
 * are trained on. With a prompt, either may be a string. */
Status chat_row_read(RowReader *reader, const Value *row, const char *prompt, const char *field);
/* Whether `field` holds messages of which the last is not the assistant's. It reads nothing. */
bool chat_row_awaits_answer(RowReader *reader, const Value *row, const char *field);
/* The chosen and the rejected answer to `prompt`, which may be "instruction". Where that is NULL,
 * or both repeat it, the prompt is the messages that both begin with. */
Status chat_row_read_pair(RowReader *reader, const Value *row, const char *prompt);
/* An instruction, perhaps with an input and a history, and its output. */
Status chat_row_read_alpaca(RowReader *reader, const Value *row);
