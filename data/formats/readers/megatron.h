/* Megatron-LM's pair. NAME.bin is bare tokens. NAME.idx has a header, and then, unaligned, each
 * sequence's int32 length, each one's int64 byte offset, and each document's first sequence
 * followed by their number. */
#pragma once

#include "base/path.h"

/* The .bin of a Megatron data set that is named by its prefix or its .idx; otherwise `name`. */
Path megatron_tokens_path(const char *name);
