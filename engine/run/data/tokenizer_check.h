/* Whether the data's ids mean the same to the model, and which tokenizer goes on with its weights.
 */
#pragma once

#include "checkpoint/source.h"
#include "data/sampling/blend.h"
#include "data/tokenizer/tokenizer.h"

/* How the ids of the data's tokenizer stand to those of the model's. */
typedef enum { IDS_WITHIN, IDS_EXTEND, IDS_DIFFER } Likeness;

/* Unless they are within them, this thread's message says where they part. */
Likeness tokenizer_likeness(const Tokenizer *own, const Tokenizer *data);

/* Refuses data from another tokenizer than `saved`, if that is one. */
Status tokenizer_check(const Blend *blend, SavedTokenizer *saved);

typedef struct {
    bool resumed;  /* so the tokenizer can gain no tokens */
    bool replaces; /* data from another tokenizer is accepted */
    const Names *added_tokens;
} TokenizerChoice;

/* The same for training, and makes `saved` the run's tokenizer. It becomes the data's if the model
 * has none, if the data's extends it, or with `replaces`; and it gains the added tokens. */
Status tokenizer_check_training(const Blend *blend, const TokenizerChoice *choice,
                                SavedTokenizer *saved);

/* Refuses a teacher or a reference to which an id means another token than it does to `saved`. If
 * either has no tokenizer there is nothing to check. */
Status tokenizer_check_companion(const SavedTokenizer *saved, const ModelSource *companion,
                                 const char *role);

/* Says so if transformers would not split text as the tokenizer does: with a warning where the
 * model's type is the cause, since the tokenizer alone would load rightly. */
void tokenizer_warn_of_class(const ModelConfig *config, const SavedTokenizer *saved);
