#include "engine/plan/floors/memo.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/memory.h"

/* An entry is a key with its result behind it. */
static int compare_keys(const void *one, const void *other) {
    return memcmp(one, other, sizeof(MemoKey));
}

static uint64_t tree_of(const MemoKey *key) {
    return XXH3_64bits(key, sizeof *key) % MEMO_TREES;
}

void *memo_find(const Memo *memo, MemoKey key) {
    MemoKey **entry = (MemoKey **)tfind(&key, &memo->roots[tree_of(&key)], compare_keys);
    return entry ? *entry + 1 : NULL;
}

void *memo_add(Memo *memo, MemoKey key, int64_t bytes) {
    MemoKey *entry = memory_zeroed(1, (int64_t)sizeof key + bytes);
    *entry = key;
    if (!tsearch(entry, &memo->roots[tree_of(&key)], compare_keys))
        memory_exhausted();
    return entry + 1;
}

void memo_free(Memo *memo) {
    for (int i = 0; i < MEMO_TREES; i++)
        tdestroy(memo->roots[i], free);
    *memo = (Memo){0};
}
