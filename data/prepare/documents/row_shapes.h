/* What a row means: text, tokens, a prompt with its completion, or a conversation. */
#pragma once

#include "data/prepare/documents/row_reader.h"

#define NEEDS_TOKENIZER                                                                            \
    "text needs a tokenizer; give --tokenizer bytes, a tokenizer.json or a model's folder"

/* Adds the ids of the row's content to the batch. `field` names it, or is NULL. */
Status row_shapes_read(RowReader *reader, const Value *row, const char *field);
