/* Results that a search has found, by the few counts that they depend on. */
#pragma once

#include <stdint.h>

enum { MEMO_KEY_COUNTS = 10, MEMO_TREES = 2048 };

/* Counts that are left out are 0. */
typedef struct {
    int64_t counts[MEMO_KEY_COUNTS];
} MemoKey;

/* It starts zeroed. */
typedef struct {
    void *roots[MEMO_TREES]; /* by the key's hash */
} Memo;

/* The result for `key`, or NULL. */
void *memo_find(const Memo *memo, MemoKey key);
/* Room for the result of a key that it lacks, zeroed. It lasts as long as the memo. */
void *memo_add(Memo *memo, MemoKey key, int64_t bytes);
void memo_free(Memo *memo);
