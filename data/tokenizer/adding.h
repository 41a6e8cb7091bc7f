/* New special tokens, as transformers' add_special_tokens() adds them. */
#pragma once

#include "base/path.h"
#include "data/tokenizer/tokenizer.h"

/* Writes the tokens into `files`, and replaces the tokenizer, which was opened from those, with
 * what they then give. A token that the vocabulary has keeps its id, and any other takes the next.
 * One that is already an added token changes nothing. */
Status tokenizer_add_tokens(const Names *tokens, TokenizerFiles *files, Tokenizer **tokenizer);

/* Refuses a token that is given twice and, unless it `may_exist`, one that would change nothing. */
Status tokenizer_check_new(const Tokenizer *tokenizer, const Names *tokens, bool may_exist);
