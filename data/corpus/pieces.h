/* One text on many threads, with the ids of encoding it whole.
 *
 * An encoder's state is what it holds back, which as a rule is the last word. A worker guesses the
 * state at the start of its piece by encoding the bytes just before it. The joiner compares the
 * guess with the state in which the piece before truly ended, and encodes the piece again in the
 * rare case that they differ. So nothing is assumed about where a tokenizer's words end. */
#pragma once

#include "data/corpus/batch.h"
#include "data/tokenizer/encoder.h"

enum { PIECE_LEAD_BYTES = 2048 };

#define FILLED_WITH_NULS "is filled with NUL bytes, as a failed copy leaves a file; copy it again"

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

int64_t count_lines(const char *text, int64_t bytes);
/* Refuses text that is not UTF-8, by its line. */
Status check_text(const Source *source, const char *text, int64_t bytes, int64_t first_line);
/* Refuses a run of NUL bytes, which no text has, by its line. */
Status check_no_nuls(const Source *source, const char *text, int64_t bytes, int64_t first_line);
