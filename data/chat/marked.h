/* A text of which only some stretches are trained on, and its ids with their mask. */
#pragma once

#include "data/tokenizer/encoder.h"

/* Zeroed, it is empty. Training begins at the first mark, stops at the second, and so on. */
typedef struct {
    Text text;
    int64_t *marks, mark_count;
} Marked;

static inline void marked_toggle(Marked *marked) {
    APPEND(marked->marks, marked->mark_count) = marked->text.bytes;
}

void marked_free(Marked *marked);

/* Zeroed, there are none. */
typedef struct {
    Marked *items;
    int64_t count;
    unsigned omissions; /* a bit for each Omission of their conversations */
} Examples;

void examples_free(Examples *examples);

/* Adds the ids of the whole text, and brings `mask`, which has a byte for each id, up to the same
 * length. A token that straddles a mark belongs to what follows the mark. */
Status marked_encode(const Marked *marked, TextEncoder *encoder, Ids *ids, Text *mask);

/* Lengthens `mask` to `count` with `trained`. */
void mask_extend(Text *mask, int64_t count, bool trained);
