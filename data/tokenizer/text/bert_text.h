/* What BERT's normaliser and pre-tokeniser do to each character, as the tokenizers library has it.
 */
#pragma once

#include "base/buffers.h"

/* In the order in which they apply. */
typedef struct {
    bool cleans;            /* drops control characters, and makes all white space a space */
    bool spaces_ideographs; /* puts a space on each side of one */
    bool drops_marks;       /* the non-spacing ones */
    bool lowers;
} CharacterRules;

/* Adds to `result` what the rules make of `text`. */
void bert_text_map(CharacterRules rules, const char *text, int64_t bytes, Text *result);

/* Whether a character is a word by itself. */
bool bert_text_is_punctuation(int32_t code);
