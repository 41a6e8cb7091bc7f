/* Unicode's normal forms C and D, as the tokenizers library computes them. */
#pragma once

#include "base/buffers.h"

typedef enum { FORM_NFC, FORM_NFD } NormalForm;

/* Adds the normal form of `text` to `result`. */
void normal_form_add(NormalForm form, const char *text, int64_t bytes, Text *result);

/* The length of the longest start of `text` whose normal forms no continuation can change. */
int64_t normal_form_settled(const char *text, int64_t bytes);
