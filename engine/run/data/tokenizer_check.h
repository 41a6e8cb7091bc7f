/* Whether the data's ids mean the same to the model, and which tokenizer goes on with its weights.
 */
#pragma once

#include "checkpoint/sharded/saved_tokenizer.h"
#include "data/sampling/blend.h"

/* Refuses data from another tokenizer than `saved`, which is the model's if it has one. In
 * training, a model without one takes the data's, as does any with `replaces`. */
Status tokenizer_check(const Blend *blend, bool training, bool replaces, SavedTokenizer *saved);

/* Says so if transformers would not split text as the tokenizer does: with a warning where the
 * model's type is the cause, since the tokenizer alone would load rightly. */
void tokenizer_warn_of_class(const ModelConfig *config, const SavedTokenizer *saved);
