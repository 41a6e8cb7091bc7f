#include "data/tokenizer/components/merger.h"

#include <stdlib.h>

#include "base/unicode.h"
#include "data/tokenizer/text/alphabet.h"
#include "data/tokenizer/text/json_python.h"

enum { CACHE_SLOTS = 1 << 16, KEY_WORDS = 3, KEY_BYTES = 8 * KEY_WORDS - 1, CACHED_IDS = 9 };

/* One cache line. The key is the word, zeros, and its length in the last byte. */
typedef struct {
    uint64_t key[KEY_WORDS];
    int32_t count, ids[CACHED_IDS];
} Cached;

typedef struct {
    int32_t previous, next; /* -1 at the ends */
} Link;

typedef struct {
    int32_t place; /* of the pair's left token */
    int32_t rank;
} Candidate;

struct Merger {
    const Bpe *bpe;
    Cached *cache;
    void *cache_memory;
    Text spelling;
    int64_t capacity; /* of `links`; the heap's is twice that, as a merge adds one entry at most */
    Link *links;
    Candidate *heap;
    int64_t heap_count;
};

Merger *merger_create(const Bpe *bpe) {
    Merger *merger = NEW(Merger, 1);
    char *memory = merger->cache_memory = NEW(Cached, CACHE_SLOTS + 1);
    merger->bpe = bpe;
    merger->cache = (Cached *)(memory + -(uintptr_t)memory % sizeof(Cached));
    return merger;
}

void merger_destroy(Merger *merger) {
    free(merger->cache_memory);
    free(merger->spelling.data);
    free(merger->links);
    free(merger->heap);
    free(merger);
}

static int32_t next_character(const Bpe *bpe, const char *word, int64_t *at) {
    return bpe->byte_level ? alphabet_character((unsigned char)word[(*at)++]) : utf8_next(word, at);
}

static int32_t character_id(const Bpe *bpe, int32_t code) {
    return code < bpe->characters ? bpe->character_ids[code] : NO_TOKEN;
}

static bool add_bytes(const Bpe *bpe, int32_t code, Ids *ids) {
    Character character = character_of(code);
    for (int i = 0; i < character.bytes; i++)
        if (bpe->byte_ids[(unsigned char)character.text[i]] == NO_TOKEN)
            return false;
    for (int i = 0; i < character.bytes; i++)
        ids_add(ids, bpe->byte_ids[(unsigned char)character.text[i]]);
    return true;
}

/* As in the tokenizers library, an unknown token waits behind the bytes that follow it. */
static void add_characters(const Bpe *bpe, const char *word, int64_t bytes, Ids *ids) {
    bool waiting = false;
    for (int64_t at = 0; at < bytes;) {
        int32_t code = next_character(bpe, word, &at), id = character_id(bpe, code);
        if (id == NO_TOKEN && (add_bytes(bpe, code, ids) || bpe->unknown == NO_TOKEN))
            continue;
        if (waiting && (id != NO_TOKEN || !bpe->fuse_unknown))
            ids_add(ids, bpe->unknown);
        waiting = id == NO_TOKEN;
        if (!waiting)
            ids_add(ids, id);
    }
    if (waiting)
        ids_add(ids, bpe->unknown);
}

static bool precedes(Candidate a, Candidate b) {
    return a.rank != b.rank ? a.rank < b.rank : a.place < b.place;
}

static void offer(Merger *merger, const int32_t *tokens, int32_t place, int32_t next) {
    if (place < 0 || next < 0)
        return;
    Candidate candidate = {place, bpe_merge(merger->bpe, tokens[place], tokens[next])->rank};
    if (candidate.rank == 0)
        return;
    int64_t at = merger->heap_count++;
    for (; at > 0 && precedes(candidate, merger->heap[(at - 1) / 2]); at = (at - 1) / 2)
        merger->heap[at] = merger->heap[(at - 1) / 2];
    merger->heap[at] = candidate;
}

static Candidate take_best(Merger *merger) {
    Candidate *heap = merger->heap, best = heap[0], last = heap[--merger->heap_count];
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < merger->heap_count; at = child) {
        child += child + 1 < merger->heap_count && precedes(heap[child + 1], heap[child]);
        if (!precedes(heap[child], last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

/* Merges in place, and gives how many tokens are left. */
static int64_t merge_tokens(Merger *merger, int32_t *tokens, int64_t count) {
    if (count > merger->capacity) {
        merger->capacity = count;
        merger->links = memory_resize(merger->links, count, sizeof(Link));
        merger->heap = memory_resize(merger->heap, 2 * count, sizeof(Candidate));
    }
    Link *links = merger->links;
    for (int32_t i = 0; i < count; i++) {
        links[i] = (Link){i - 1, i + 1 < count ? i + 1 : -1};
        offer(merger, tokens, i, links[i].next);
    }
    while (merger->heap_count > 0) {
        Candidate best = take_best(merger);
        int32_t left = best.place, right = links[left].next;
        const Merge *merge = right < 0 ? NULL : bpe_merge(merger->bpe, tokens[left], tokens[right]);
        if (!merge || merge->rank != best.rank) /* one of the two has merged since */
            continue;
        tokens[left] = merge->result;
        int32_t next = links[left].next = links[right].next;
        links[right].next = -1;
        if (next >= 0)
            links[next].previous = left;
        offer(merger, tokens, links[left].previous, left);
        offer(merger, tokens, left, next);
    }
    int64_t kept = 0;
    for (int64_t i = 0; i >= 0; i = links[i].next)
        tokens[kept++] = tokens[i];
    return kept;
}

static int32_t whole_word_id(Merger *merger, const char *word, int64_t bytes) {
    merger->spelling.bytes = 0;
    for (int64_t at = 0; at < bytes;) {
        int32_t code = next_character(merger->bpe, word, &at);
        Character character = code ? character_of(code) : (Character){SPELT_NUL, 2};
        text_add(&merger->spelling, character.text, character.bytes);
    }
    return bpe_id(merger->bpe, merger->spelling.data);
}

static void encode_afresh(Merger *merger, const char *word, int64_t bytes, Ids *ids) {
    int32_t id = merger->bpe->ignore_merges ? whole_word_id(merger, word, bytes) : NO_TOKEN;
    int64_t first = ids->count;
    if (id != NO_TOKEN)
        ids_add(ids, id);
    else
        add_characters(merger->bpe, word, bytes, ids);
    if (ids->count - first > 1)
        ids->count = first + merge_tokens(merger, ids->items + first, ids->count - first);
}

static void encode_part(Merger *merger, const char *word, int64_t bytes, Ids *ids) {
    if (bytes > KEY_BYTES) {
        encode_afresh(merger, word, bytes, ids);
        return;
    }
    uint64_t key[KEY_WORDS] = {[KEY_WORDS - 1] = (uint64_t)bytes << 56};
    for (int64_t i = 0; i < bytes; i++)
        key[i / 8] |= (uint64_t)(unsigned char)word[i] << i % 8 * 8;
    Cached *cached = &merger->cache[random_mix(key[0] + 31 * key[1] + 961 * key[2]) % CACHE_SLOTS];
    int64_t first = ids->count;
    int32_t *place = ids_reserve(ids, CACHED_IDS);
    if (cached->key[0] == key[0] && cached->key[1] == key[1] && cached->key[2] == key[2]) {
        memcpy(place, cached->ids, sizeof cached->ids);
        ids->count += cached->count;
        return;
    }
    encode_afresh(merger, word, bytes, ids);
    if (ids->count - first > CACHED_IDS)
        return;
    memcpy(cached->key, key, sizeof key);
    cached->count = (int32_t)(ids->count - first);
    memcpy(cached->ids, ids->items + first, (size_t)cached->count * sizeof(int32_t));
}

/* A character outside the vocabulary becomes other tokens or none, whose joins are not recorded. */
static bool can_cut(const Bpe *bpe, int32_t before, int32_t after) {
    uint64_t bit = bpe_hash(before, after) % JOIN_BITS;
    return !(bpe->joins[bit / 8] >> bit % 8 & 1) && character_id(bpe, before) != NO_TOKEN &&
           character_id(bpe, after) != NO_TOKEN;
}

int64_t merger_encode(Merger *merger, const char *word, int64_t bytes, bool whole, Ids *ids) {
    const Bpe *bpe = merger->bpe;
    int64_t taken = 0;
    if (!bpe->ignore_merges && (!whole || bytes > KEY_BYTES)) {
        int32_t before = 0;
        for (int64_t at = 0, next = 0; at < bytes; at = next) {
            int32_t after = next_character(bpe, word, &next);
            if (at > 0 && !utf8_continues(word[at]) && can_cut(bpe, before, after)) {
                encode_part(merger, word + taken, at - taken, ids);
                taken = at;
            }
            before = after;
        }
    }
    if (!whole)
        return taken;
    if (taken < bytes)
        encode_part(merger, word + taken, bytes - taken, ids);
    return bytes;
}
