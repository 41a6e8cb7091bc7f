/* Tools and their calls, in the one form that templates read.
 *
 * A table gives every object the keys of all, with nulls, and one type to each number. The tools'
 * schemas tell such a null from one that was meant; where they cannot, the row is refused. */
#pragma once

#include "data/prepare/documents/row_json.h"

/* The row's "tools" or "functions", each as {"type", "function"}; NULL for none. Release them even
 * if this fails. */
Status chat_tools_read(RowReader *reader, const Value *row, json_t **tools);

/* `given` is a list of calls or one, or either as a string. Adds each to `calls` as {"id", "type",
 * "function": {"name", "arguments"}}, with an object of arguments. */
Status chat_tools_add_calls(RowReader *reader, json_t *given, const json_t *tools, json_t *calls);
