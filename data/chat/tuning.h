/* What a model that is tuned on examples must take from them: the template that they were laid out
 * by, and the token that ends an answer, at which its generation has to stop. */
#pragma once

#include "data/chat/chat.h"

/* Notes both in the tokenizer files that go with the shards. `chat` is NULL for plain completions.
 */
Status tuning_note(const Chat *chat, int32_t end, const Tokenizer *tokenizer,
                   TokenizerFiles *files);

/* Gives a model's `files` what was noted in the data's tokenizer folder, if anything was, and
 * changes nothing else. `model_config` is its config.json, or NULL. */
Status tuning_adopt(const char *folder, const json_t *model_config, TokenizerFiles *files);
