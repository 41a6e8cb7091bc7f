/* The documents of a batch's rows, each with its ids or its fault. */
#pragma once

#include "data/prepare/documents/row_reader.h"

/* On a worker. An empty text has neither. */
void row_documents_encode(RowReader *reader, Batch *batch);
