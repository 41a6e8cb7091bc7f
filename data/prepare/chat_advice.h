/* The flags that give a base model a chat template. */
#pragma once

#include "data/tokenizer/tokenizer.h"

/* For a `status` of chat_open() with this template's name, which may be NULL. Where the tokenizer
 * lacks a template or a built-in one's tokens, this thread's message then ends with the flags. */
Status chat_advice_add(Status status, const Tokenizer *tokenizer, const TokenizerFiles *files,
                       const char *name);
