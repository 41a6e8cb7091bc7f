/* The decoders of a tokenizer.json, in the one order that can be run a token at a time. */
#pragma once

#include "base/json.h"
#include "base/unicode.h"

typedef struct {
    bool joins_with_spaces; /* there is no decoder */
    char joining[32];       /* WordPiece's: a token loses this prefix, or else gains a space, */
    bool cleans_up;         /* unless it is punctuation or a contraction */
    bool byte_level, byte_fallback;
    Character from, to;  /* replaced in each token, */
    bool drops_in_first; /* but dropped from the first */
    Character strip;     /* taken from the start of the text, */
    int64_t strip_count; /* up to this many times */
} Decoding;

/* Reads its "decoder" into a zeroed Decoding. */
Status decoding_read(const json_t *root, Decoding *decoding);
