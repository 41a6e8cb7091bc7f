/* The special tokens that the files beside a tokenizer.json name. */
#pragma once

#include "data/tokenizer/tokenizer.h"

/* The eos_token of the tokenizer's configuration, or else the generation configuration's first, or
 * else a token with a well-known name, or else NO_TOKEN. */
Status special_end_of_text(const Tokenizer *tokenizer, const TokenizerFiles *files, int32_t *id);

/* What an encoder's examples are made with: [CLS], [SEP] and [MASK], or <s>, </s> and <mask>. */
typedef struct {
    int32_t first, separator, mask;
} MaskingTokens;

/* Each is the cls_token, sep_token or mask_token of the tokenizer's configuration, or else the
 * token with one of those names. It fails if there is none. */
Status special_masking(const Tokenizer *tokenizer, const TokenizerFiles *files,
                       MaskingTokens *tokens);
/* The pad_token likewise, or NO_TOKEN. */
Status special_padding(const Tokenizer *tokenizer, const TokenizerFiles *files, int32_t *id);

/* Adds the eos_token_id, one or a list, of a config.json or a generation_config.json. */
Status special_add_end_ids(const json_t *config, Ids *ids);

/* Fills in what transformers needs to load the files beside a model of any family, and to stop at
 * `end`, which may be NO_TOKEN. A file that lacks nothing is left as it is. */
Status special_complete_files(const Tokenizer *tokenizer, int32_t end, TokenizerFiles *files);
/* The same for generation_config.json alone. */
Status special_stop_at(const Tokenizer *tokenizer, int32_t end, TokenizerFiles *files);
