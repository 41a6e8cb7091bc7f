/* Rows of data as `inspect` shows them. */
#pragma once

#include "base/json.h"
#include "checkpoint/source.h"
#include "data/sampling/rows.h"
#include "data/tokenizer/tokenizer.h"

/* The tokenizer that `name` gives or, if that is NULL, the one beside the data; NULL for none. */
Status row_report_tokenizer(const char *name, const Dataset *dataset, Tokenizer **tokenizer);
/* Leaves it NULL if the model has none. */
Status row_report_models_tokenizer(const ModelSource *model, Tokenizer **tokenizer);

/* Adds the first `shown` positions of a row to the list `samples`: its inputs, its targets, and the
 * text of each of its documents. Without a tokenizer the text is of ids. */
Status row_report_add(Rows *rows, int64_t index, int64_t shown, const Tokenizer *tokenizer,
                      json_t *samples);
/* The same for an example, with its token types and its label. */
Status row_report_add_example(Rows *rows, ExampleDraw draw, const Tokenizer *tokenizer,
                              json_t *samples);
void row_report_print(const json_t *samples);
