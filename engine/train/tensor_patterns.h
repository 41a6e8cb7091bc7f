/* The globs by which flags choose tensors, on the names in Hugging Face's files and in
 * named_parameters(). */
#pragma once

#include "base/error.h"
#include "shard/parallel/tensor_table.h"

/* Sets `matched`, by tensor, to whether the pattern matches it, and says if any does. */
bool tensor_pattern_match(const char *pattern, const TensorTable *table, bool *matched);
/* The same, but a pattern that matches none, or only some of a stack of experts, is refused in the
 * name of its flag. */
Status tensor_pattern_select(const char *flag, const char *pattern, const TensorTable *table,
                             bool *matched);
