#include "data/tokenizer/text/token_trie.h"

#include <stdlib.h>

typedef struct TrieNode {
    int32_t child, sibling; /* places from 1, or 0 */
    char byte;
    bool ends;
    AddedToken token;
} Node;

static Node *node_at(const TokenTrie *set, int32_t place) {
    return &set->nodes[place - 1];
}

static int32_t child_of(const TokenTrie *set, int32_t parent, char byte) {
    int32_t place = node_at(set, parent)->child;
    while (place && node_at(set, place)->byte != byte)
        place = node_at(set, place)->sibling;
    return place;
}

static int32_t add_node(TokenTrie *set, char byte, int32_t sibling) {
    APPEND(set->nodes, set->node_count) = (Node){.byte = byte, .sibling = sibling};
    return set->node_count;
}

void token_trie_insert(TokenTrie *set, const char *text, int64_t bytes, AddedToken token) {
    int32_t *root = &set->roots[(unsigned char)*text];
    if (!*root)
        *root = add_node(set, *text, 0);
    int32_t place = *root;
    for (const char *end = text + bytes; ++text < end;) {
        int32_t child = child_of(set, place, *text);
        if (!child) {
            child = add_node(set, *text, node_at(set, place)->child);
            node_at(set, place)->child = child;
        }
        place = child;
    }
    node_at(set, place)->ends = true;
    node_at(set, place)->token = token;
    set->any_strips_left |= token.strips_left;
}

void token_trie_free(TokenTrie *set) {
    free(set->nodes);
    *set = (TokenTrie){0};
}

AddedMatch token_trie_find(const TokenTrie *set, const char *text, int64_t bytes, int64_t from,
                           bool whole) {
    for (int64_t start = from; set->nodes && start < bytes; start++) {
        AddedMatch match = {NULL, start, start};
        int32_t place = set->roots[(unsigned char)text[start]];
        for (int64_t end = start + 1; place; end++) {
            if (end == bytes && !whole)
                return (AddedMatch){NULL, start, start};
            if (node_at(set, place)->ends)
                match = (AddedMatch){&node_at(set, place)->token, start, end};
            place = end < bytes ? child_of(set, place, text[end]) : 0;
        }
        if (match.token)
            return match;
    }
    return (AddedMatch){NULL, bytes, bytes};
}
