/* The examples that BERT's own trainers store, read in place. Those without masks get fresh ones in
 * every epoch. A compressed file gives many neighbours for the price of one example, so they are
 * read, kept and shuffled in blocks. */
#pragma once

#include "data/masked_lm/stored/example_files.h"

/* `format` is example_files_format()'s. As a BlendOpener, it leaves both to be closed. */
Status stored_source_open(const char *name, const ExampleFormat *format, Reading reading,
                          EncoderInput *input, Dataset *dataset, ExampleSource *source);
/* Whether the files of an open one hold their own masks. */
bool stored_source_has_masks(const ExampleSource *source);
