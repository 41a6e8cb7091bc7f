/* The files that a --data names: a file, a Megatron prefix, a pattern, or a folder's token files.
 */
#pragma once

#include "data/formats/token_file.h"
#include "data/selection/selection.h"

/* Adds them in name order. Free the selection even if this fails. */
Status listing_find(const char *name, Selection *selection);
/* The same, where a folder gives the files of other suffixes. */
typedef bool SuffixTest(const char *path);
Status listing_find_with(const char *name, SuffixTest *has_suffix, Selection *selection);
/* Whether the name is instead of text or other documents, which must be prepared first. */
bool listing_is_raw(const char *name, TokenHints hints);
