/* The `bytes` tokenizer, as Hugging Face files. */
#pragma once

#include "data/tokenizer/files.h"

/* Adds the files with which transformers gives the ids of `bytes`. */
void bytes_tokenizer_files(TokenizerFiles *files);
