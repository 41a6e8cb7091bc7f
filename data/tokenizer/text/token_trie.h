/* A set of added tokens, which are found in a text before it is split: leftmost, then longest. */
#pragma once

#include "base/buffers.h"

typedef struct {
    int32_t id;
    bool strips_left, strips_right; /* it takes the white space on that side with it */
} AddedToken;

/* A trie. Zeroed, it is empty. */
typedef struct {
    int32_t roots[256]; /* by first byte: a node's place from 1, or 0 */
    struct TrieNode *nodes;
    int32_t node_count;
    bool any_strips_left;
} TokenTrie;

void token_trie_insert(TokenTrie *set, const char *text, int64_t bytes, AddedToken token);
void token_trie_free(TokenTrie *set);

/* Without a token, none can begin before `start`. */
typedef struct {
    const AddedToken *token;
    int64_t start, end;
} AddedMatch;

/* Unless the text is `whole`, more may follow, and a match that could change is not one yet. */
AddedMatch token_trie_find(const TokenTrie *set, const char *text, int64_t bytes, int64_t from,
                           bool whole);
