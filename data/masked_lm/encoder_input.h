/* What every source of examples for masked language modelling is told. */
#pragma once

#include "base/numbers.h"
#include "data/examples/source.h"
#include "data/tokenizer/tokenizer.h"

/* The labels of next-sentence prediction, as transformers numbers them. */
enum { NEXT_IS_TRUE, NEXT_IS_RANDOM };
/* [CLS] and [SEP]; a pair has another [SEP] between its segments. */
enum { SINGLE_FRAME = 2, PAIR_FRAME = 3 };

#define USUAL_MASK_RATE 0.15

/* What the model can take. */
typedef struct {
    int64_t vocabulary, token_types, max_length;
    bool next_sentence; /* it has that head */
} EncoderLimits;

typedef struct {
    EncoderLimits limits;
    double mask_rate;
    /* NULL for none. A source that keeps it sets this to NULL, and closes it in the end. */
    Tokenizer *tokenizer;
    TokenizerFiles files;
} EncoderInput;
