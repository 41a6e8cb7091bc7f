#include "engine/plan/floors/memo.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* An entry is a key with its result behind it. */
static int compare_keys(const void *one, const void *other) {
    return memcmp(one, other, sizeof(MemoKey));
}

void *memo_find(const Memo *memo, MemoKey key) {
    MemoKey **entry = (MemoKey **)tfind(&key, &memo->root, compare_keys);
    return entry ? *entry + 1 : NULL;
}

void *memo_add(Memo *memo, MemoKey key, int64_t bytes) {
    MemoKey *entry = memory_zeroed(1, (int64_t)sizeof key + bytes);
    *entry = key;
    if (!tsearch(entry, &memo->root, compare_keys))
        memory_exhausted();
    return entry + 1;
}

void memo_free(Memo *memo) {
    tdestroy(memo->root, free);
    memo->root = NULL;
}
