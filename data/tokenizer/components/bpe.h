/* Byte-pair encoding: a word's characters become tokens, and neighbours merge, the pair of lowest
 * rank first and leftmost first, until none can. */
#pragma once

#include "base/random.h"
#include "data/tokenizer/components/vocabulary.h"

enum { JOIN_BITS = 1 << 20 };

typedef struct {
    int32_t left, right;
    int32_t rank; /* from 1; 0 in an empty slot */
    int32_t result;
} Merge;

typedef struct {
    bool byte_level; /* a word's characters are its bytes, in the byte-level alphabet */
    bool ignore_merges, fuse_unknown;
    json_t *vocabulary;     /* token to id */
    int32_t *character_ids; /* [characters], or NO_TOKEN */
    int32_t characters;
    int32_t byte_ids[256]; /* for byte fallback, or NO_TOKEN */
    int32_t unknown;       /* or NO_TOKEN, which drops unknown characters */
    Merge *merges;         /* [merge_mask + 1], a hash table */
    uint64_t merge_mask;
    /* A bit is set for the two characters that meet in each merge. Between two others, a word can
     * be cut without changing its tokens. */
    uint8_t *joins;
} Bpe;

/* Reads tokenizer.json's "model". Free it even if this fails. */
Status bpe_read(const json_t *model, Bpe *bpe);
void bpe_free(Bpe *bpe);

static inline int32_t bpe_id(const Bpe *bpe, const char *token) {
    return vocabulary_find(bpe->vocabulary, token);
}

static inline uint64_t bpe_hash(int32_t left, int32_t right) {
    return random_mix((uint64_t)left << 32 | (uint64_t)right);
}

/* The pair's slot, or the empty one that it would take. */
static inline Merge *bpe_merge(const Bpe *bpe, int32_t left, int32_t right) {
    for (uint64_t slot = bpe_hash(left, right);; slot++) {
        Merge *merge = &bpe->merges[slot & bpe->merge_mask];
        if (merge->rank == 0 || (merge->left == left && merge->right == right))
            return merge;
    }
}
