#include "data/masked_lm/masking.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/random.h"

#define MASKED_SHARE 0.8
#define REPLACED_SHARE 0.1
/* Sets these keys apart from the others that a seed gives. */
#define EXAMPLE_KEYS 0x4D41534B45444C4DULL

/* How WordPiece begins the rest of a word, and how byte-level BPE and SentencePiece begin a word.
 */
#define CONTINUATION "##"
#define BYTE_SPACE "Ġ"
#define BYTE_NEWLINE "Ċ"
#define PIECE_SPACE "▁"

static bool ends_sentence(const char *token) {
    static const char *const ends[] = {".", "!", "?", "。", "！", "？", "।", "؟", BYTE_NEWLINE};
    for (int i = 0; i < COUNT_OF(ends); i++)
        if (path_has_suffix(token, ends[i]))
            return true;
    return false;
}

static bool begins_with_space(const char *token) {
    return starts_with(token, BYTE_SPACE) || starts_with(token, PIECE_SPACE);
}

/* WordPiece may have those characters as tokens too, but as no common beginning. */
static bool spells_spaces(const Tokenizer *tokenizer, const Ids *ordinary) {
    int64_t balance = 0;
    for (int64_t i = 0; i < ordinary->count; i++) {
        const char *token = tokenizer_token(tokenizer, ordinary->items[i]);
        balance += begins_with_space(token) - starts_with(token, CONTINUATION);
    }
    return balance > 0;
}

static void classify(const Tokenizer *tokenizer, int64_t vocabulary, Masker *masker) {
    masker->size = tokenizer_size(tokenizer);
    masker->classes = NEW(uint8_t, masker->size);
    for (int32_t id = 0; id < masker->size; id++)
        if (id >= vocabulary || !tokenizer_token(tokenizer, id) ||
            tokenizer_is_special(tokenizer, id) || id == masker->ids.first ||
            id == masker->ids.separator || id == masker->ids.mask)
            masker->classes[id] = TOKEN_SPECIAL;
        else
            ids_add(&masker->ordinary, id);
    bool spaced = spells_spaces(tokenizer, &masker->ordinary);
    for (int64_t i = 0; i < masker->ordinary.count; i++) {
        int32_t id = masker->ordinary.items[i];
        const char *token = tokenizer_token(tokenizer, id);
        bool begins = spaced ? begins_with_space(token) : !starts_with(token, CONTINUATION);
        masker->classes[id] =
            (ends_sentence(token) ? TOKEN_ENDS_SENTENCE : 0) | (begins ? TOKEN_BEGINS_WORD : 0);
    }
}

Status masker_open(const EncoderInput *input, Masker *masker) {
    const Tokenizer *tokenizer = input->tokenizer;
    int64_t vocabulary = input->limits.vocabulary;
    *masker = (Masker){.rate = input->mask_rate};
    if (!tokenizer)
        return fail(ERROR_INPUT, "making examples of it needs its tokenizer; give --tokenizer, "
                                 "such as a vocab.txt, or a --model that has one");
    TRY(special_masking(tokenizer, &input->files, &masker->ids));
    int64_t largest = max64(masker->ids.mask, max64(masker->ids.first, masker->ids.separator));
    if (largest >= vocabulary)
        return fail(ERROR_INPUT,
                    "the tokenizer's %s is %lld, outside the model's vocabulary of %lld; use the "
                    "model that goes with the tokenizer",
                    tokenizer_token(tokenizer, largest), (long long)largest, (long long)vocabulary);
    classify(tokenizer, vocabulary, masker);
    return masker->ordinary.count > 0 ? OK
                                      : fail(ERROR_INPUT, "the tokenizer has only special tokens");
}

Status masker_open_synthetic(const EncoderInput *input, Masker *masker) {
    int32_t size = (int32_t)input->limits.vocabulary, words = size - 3;
    *masker = (Masker){.ids = {words, words + 1, words + 2},
                       .size = size,
                       .classes = NEW(uint8_t, size),
                       .rate = input->mask_rate};
    for (int32_t id = 0; id < size; id++) {
        masker->classes[id] = id < words ? TOKEN_BEGINS_WORD : TOKEN_SPECIAL;
        if (id < words)
            ids_add(&masker->ordinary, id);
    }
    return words > 0 ? OK : fail(ERROR_INPUT, "the model's vocabulary is too small to mask");
}

void masker_close(Masker *masker) {
    free(masker->classes);
    free(masker->ordinary.items);
    *masker = (Masker){0};
}

int64_t masker_bytes(const Masker *masker) {
    return masker->size + 2 * masker->ordinary.count * (int64_t)sizeof(int32_t);
}

void masker_log(const Masker *masker, const char *label, const char *name) {
    log_info("%s: %g%% of the tokens of %s are masked as they are read", label, 100 * masker->rate,
             name);
}

uint64_t draw_key(ExampleDraw draw, DrawPurpose purpose) {
    uint64_t epoch = random_key(random_key(draw.seed, EXAMPLE_KEYS), (uint64_t)draw.epoch);
    return random_key(random_key(epoch, (uint64_t)draw.index), purpose);
}

static int32_t disguise(const Masker *masker, ExampleDraw draw, uint64_t position, int32_t token) {
    double fate = random_uniform(draw_key(draw, DRAW_FATE), position);
    if (fate < MASKED_SHARE)
        return masker->ids.mask;
    uint64_t bits = random_bits(draw_key(draw, DRAW_REPLACEMENT), position);
    return fate < MASKED_SHARE + REPLACED_SHARE
               ? masker->ordinary.items[bits % (uint64_t)masker->ordinary.count]
               : token;
}

/* The count is rounded at random, so that short examples are masked at the same rate as long ones.
 * Each token is then chosen with the chance of those still wanted among those still to come. */
void masker_apply(const Masker *masker, ExampleDraw draw, Example *example) {
    int64_t length = example->lengths[0], left = 0;
    for (int64_t i = 0; i < length; i++)
        left += !(masker->classes[example->ids[i]] & TOKEN_SPECIAL);
    double rounding = random_uniform(draw_key(draw, DRAW_COUNT), 0);
    int64_t wanted = max64(1, (int64_t)(masker->rate * (double)left + rounding));
    uint64_t choices = draw_key(draw, DRAW_CHOICE);
    for (int64_t i = 0; i < length; i++) {
        int32_t token = example->ids[i];
        example->targets[i] = NO_TARGET;
        if (masker->classes[token] & TOKEN_SPECIAL)
            continue;
        bool chosen = random_uniform(choices, (uint64_t)i) * (double)left < (double)wanted;
        left--;
        if (!chosen)
            continue;
        wanted--;
        example->targets[i] = token;
        example->ids[i] = disguise(masker, draw, (uint64_t)i, token);
    }
}
