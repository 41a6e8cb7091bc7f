/* BERT's masks, and what else is needed of a tokenizer to make examples from its ids. */
#pragma once

#include "data/masked_lm/encoder_input.h"
#include "data/tokenizer/special.h"

enum { TOKEN_SPECIAL = 1, TOKEN_ENDS_SENTENCE = 2, TOKEN_BEGINS_WORD = 4 };

/* Zeroed, it is closed. */
typedef struct {
    MaskingTokens ids;
    int32_t size;     /* of the tokenizer */
    uint8_t *classes; /* [size]; an id without a token counts as special */
    Ids ordinary;     /* all that the model has and that are not special */
    double rate;
} Masker;

/* It does not keep the tokenizer. Close it even if this fails. */
Status masker_open(const EncoderInput *input, Masker *masker);
/* For random ids, which need no tokenizer: the last three stand for the special tokens. */
Status masker_open_synthetic(const EncoderInput *input, Masker *masker);
void masker_close(Masker *masker);
int64_t masker_bytes(const Masker *masker);
void masker_log(const Masker *masker, const char *label, const char *name);

/* What is random about an example has a key for each of these, new in every epoch. */
typedef enum { DRAW_COUNT, DRAW_CHOICE, DRAW_FATE, DRAW_REPLACEMENT, DRAW_PAIR } DrawPurpose;

uint64_t draw_key(ExampleDraw draw, DrawPurpose purpose);

/* Sets the targets of an example whose ids are the tokenizer's. It chooses the rate's share of the
 * tokens that are not special, and one at least. Of those, 80% become the mask, 10% an ordinary
 * token at random, and 10% stay. */
void masker_apply(const Masker *masker, ExampleDraw draw, Example *example);
