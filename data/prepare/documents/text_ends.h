/* What goes around a text's own ids: the tokenizer's template, such as a begin token, and the end
 * token. A text that spells them out itself gets one of each. */
#pragma once

#include "data/tokenizer/tokenizer.h"

typedef struct {
    const Tokenizer *tokenizer;
    int32_t end;  /* may be NO_TOKEN */
    bool repeats; /* data version 1: they are added whatever the text has */
} TextEnds;

/* For the text that is the ids from `start` on. `mask` is NULL, or has a byte for each id: what
 * goes before is not trained on, and what goes after is. */
void text_wrap(const TextEnds *ends, Ids *ids, Text *mask, int64_t start);
/* Its halves, for the first and the last piece of a text. */
void text_begin(const TextEnds *ends, Ids *ids, Text *mask, int64_t start);
void text_end(const TextEnds *ends, Ids *ids, Text *mask, int64_t start);
