/* Tokenizers: `bytes`, and WordPiece or byte-level or byte-fallback BPE as a tokenizer.json
 * describes it, with the ids of Hugging Face's tokenizers library, and with what transformers adds
 * from the files beside it (settings.h). docs/tokenizers.md lists the components; any other is
 * refused by name.
 *
 * A Tokenizer never changes once open, so threads may share it. Each makes its own TextEncoder
 * (encoder.h) or TextDecoder (decoder.h). */
#pragma once

#include "base/buffers.h"
#include "data/tokenizer/components/template.h"
#include "data/tokenizer/files.h"

/* A byte of UTF-8 is its own id, and 256 ends a text. */
#define BYTES_TOKENIZER "bytes"
enum { BYTES_END_OF_TEXT = 256, BYTES_VOCABULARY = 257 };

typedef struct Tokenizer Tokenizer;

/* Opens bytes, a tokenizer.json, a vocab.txt, a model's folder, or a checkpoint or folder of shards
 * that carries one. Adds its files to `files`; free them even if this fails. */
Status tokenizer_load(const char *path, TokenizerFiles *files, Tokenizer **tokenizer);
/* The files need not outlive it. */
Status tokenizer_open(const TokenizerFiles *files, Tokenizer **tokenizer);
/* Call it before encoding. A setting beside tokenizer.json that is not supported is refused here
 * and not on opening, so that ids which are already stored can still be used and decoded. */
Status tokenizer_check_settings(const Tokenizer *tokenizer);
/* Replaces one that was opened from `files` with what their tokenizer.json alone gives. */
Status tokenizer_reopen_alone(const TokenizerFiles *files, Tokenizer **tokenizer);
/* Takes NULL too. */
void tokenizer_close(Tokenizer *tokenizer);

/* One more than the largest id, added tokens included. */
int32_t tokenizer_size(const Tokenizer *tokenizer);
/* The same without the tokens that only the files beside tokenizer.json list. A model often has no
 * row for those, as for a padding token. */
int32_t tokenizer_file_size(const Tokenizer *tokenizer);
/* A token as tokenizer.json spells it, with SPELT_NUL for U+0000, or NULL for an id that has none.
 */
const char *tokenizer_token(const Tokenizer *tokenizer, int64_t id);
/* The reverse, or NO_TOKEN. */
int32_t tokenizer_id(const Tokenizer *tokenizer, const char *token);
bool tokenizer_is_added(const Tokenizer *tokenizer, const char *token);
/* Of the added tokens, those such as [SEP] that are no part of a text. */
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);
/* "bytes", or 16 hexadecimal digits that depend on the token of each id and on nothing else. */
const char *tokenizer_fingerprint(const Tokenizer *tokenizer);
/* That of the tokens in tokenizer.json alone. Shards that have it
 * were made without any others, and each of their ids means the same to this tokenizer. */
const char *tokenizer_file_fingerprint(const Tokenizer *tokenizer);

const Template *tokenizer_template(const Tokenizer *tokenizer);
