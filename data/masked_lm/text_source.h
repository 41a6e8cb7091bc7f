/* Examples made from a stream of tokens: each passage as [CLS] A [SEP], with fresh masks in every
 * epoch. For a model with the next-sentence head it is [CLS] A [SEP] B [SEP]. The passage is then
 * cut in two afresh too, and half of the time B is from another document. */
#pragma once

#include "data/formats/dataset.h"
#include "data/masked_lm/encoder_input.h"

/* The data set outlives the source. Close the source even if this fails. */
Status text_source_open(Dataset *dataset, const EncoderInput *input, ExampleSource *source);
