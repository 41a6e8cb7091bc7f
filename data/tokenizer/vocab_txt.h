/* BERT's vocab.txt, a token a line, which is all that many BERT models have of a tokenizer. */
#pragma once

#include "data/tokenizer/files.h"

#define VOCAB_TXT "vocab.txt"

/* If the files have one and no tokenizer.json, this adds the tokenizer.json that BertTokenizer
 * makes of it and of tokenizer_config.json. */
Status vocab_txt_convert(TokenizerFiles *files);
