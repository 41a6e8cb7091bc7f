/* The files that a --data names: a file, a Megatron prefix, a pattern, or a folder's token files.
 */
#pragma once

#include "data/selection.h"
#include "data/token_file.h"

/* Adds them in name order. Free the selection even if this fails. */
Status listing_find(const char *name, Selection *selection);
/* Whether the name is instead of text or other documents, which must be prepared first. */
bool listing_is_raw(const char *name, TokenHints hints);
