#include "data/masked_lm/segments.h"

#include <stdlib.h>

#include "base/random.h"

typedef enum { WITHIN_WORD, BETWEEN_WORDS, BETWEEN_SENTENCES } Gap;

static bool ends_sentence(const Masker *masker, int32_t id) {
    return masker->classes[id] & TOKEN_ENDS_SENTENCE;
}

static Gap gap_before(const Masker *masker, Excerpt text, int64_t place) {
    int32_t id = text.ids[place];
    if (place == 0 ? text.opens_document
                   : ends_sentence(masker, text.ids[place - 1]) && !ends_sentence(masker, id))
        return BETWEEN_SENTENCES;
    return masker->classes[id] == TOKEN_BEGINS_WORD ? BETWEEN_WORDS : WITHIN_WORD;
}

/* The nth of equal places replaces the choice with a chance of 1 in n. */
int64_t segment_start(const Masker *masker, Excerpt text, int64_t least, int64_t most,
                      uint64_t key) {
    Gap best = WITHIN_WORD;
    uint64_t equals = 0;
    int64_t chosen = least;
    for (int64_t place = least; place <= most; place++) {
        Gap gap = gap_before(masker, text, place);
        if (gap < best)
            continue;
        equals = gap > best ? 1 : equals + 1;
        best = gap;
        if (random_bits(key, (uint64_t)place) % equals == 0)
            chosen = place;
    }
    return chosen;
}

Excerpt segment_imitate(const Masker *masker, Excerpt text, Excerpt like, int64_t room,
                        uint64_t key) {
    int64_t start = segment_start(masker, text, 0, max64(text.count - like.count, 0), key);
    int64_t most = min64(room, text.count - start), nearest = INT64_MAX;
    Excerpt segment = {text.ids + start, min64(like.count, most), false};
    if (!ends_sentence(masker, like.ids[like.count - 1]))
        return segment;
    for (int64_t count = 1; count <= most; count++)
        if (ends_sentence(masker, segment.ids[count - 1]) && llabs(count - like.count) < nearest) {
            nearest = llabs(count - like.count);
            segment.count = count;
        }
    return segment;
}
