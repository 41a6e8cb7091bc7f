/* Unicode's normal form C, as the tokenizers library computes it. */
#pragma once

#include "base/buffers.h"

/* Adds the normal form of `text` to `result`. */
void nfc_normalize(const char *text, int64_t bytes, Text *result);

/* The length of the longest start of `text` whose normal form no continuation can change. */
int64_t nfc_settled(const char *text, int64_t bytes);
