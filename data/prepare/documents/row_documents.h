/* What a row means: text, tokens, a prompt with its completion, or a conversation. */
#pragma once

#include "data/prepare/documents/row_reader.h"

#define NEEDS_TOKENIZER                                                                            \
    "text needs a tokenizer; give prepare --tokenizer bytes, a tokenizer.json or a model's folder"

/* On a worker. Gives the batch the documents of its rows, each with its ids or its fault. An empty
 * text has neither. */
void row_documents_encode(RowReader *reader, Batch *batch);
