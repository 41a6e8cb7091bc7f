/* Runs BPE on words: one thread's working memory, with a cache of short words. */
#pragma once

#include "base/buffers.h"
#include "data/tokenizer/components/bpe.h"

typedef struct Merger Merger;

Merger *merger_create(const Bpe *bpe);
void merger_destroy(Merger *merger);

/* Adds the ids of a word of under 2 GiB, in n log n time. Unless it is `whole`, more of it may
 * follow, and only a start that cannot change is taken. Gives the bytes taken. */
int64_t merger_encode(Merger *merger, const char *word, int64_t bytes, bool whole, Ids *ids);
