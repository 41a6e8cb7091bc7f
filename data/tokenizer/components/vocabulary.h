/* Tokens and their ids: the BPE model's, and those that are added to it. */
#pragma once

#include "data/tokenizer/components/bpe.h"

typedef struct {
    const Bpe *bpe;
    json_t *added;       /* token to id */
    const char **tokens; /* [size]; they belong to `bpe` and `added` */
    int32_t size;
    char fingerprint[17]; /* of the token of each id */
} Vocabulary;

/* Sets `tokens`, `size` and `fingerprint`. Call it again after `added` has grown. */
Status vocabulary_list(Vocabulary *vocabulary);
void vocabulary_free(Vocabulary *vocabulary);

/* NULL for an id that has none. */
const char *vocabulary_token(const Vocabulary *vocabulary, int64_t id);
/* The reverse, or NO_TOKEN. */
int32_t vocabulary_id(const Vocabulary *vocabulary, const char *token);
