/* One text on many threads, with the ids of encoding it whole.
 *
 * An encoder's state is what it holds back, which as a rule is the last word. A worker guesses the
 * state at the start of its piece by encoding the bytes just before it. The joiner compares the
 * guess with the state in which the piece before truly ended, and encodes the piece again in the
 * rare case that they differ. So nothing is assumed about where a tokenizer's words end. */
#pragma once

#include "data/corpus/batches/batch.h"
#include "data/tokenizer/encoder.h"

/* On a worker. */
void piece_encode(TextEncoder *encoder, Batch *batch);

/* Set `tokenizer`, and zero the rest. */
typedef struct {
    const Tokenizer *tokenizer;
    TextEncoder *encoder;
    Text state;
} Joiner;

/* Takes the pieces in order, and leaves the right ids in each. */
Status joiner_take(Joiner *joiner, Batch *batch);
void joiner_free(Joiner *joiner);
