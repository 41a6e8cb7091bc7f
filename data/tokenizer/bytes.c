#include "data/tokenizer/bytes.h"

#include "base/unicode.h"
#include "data/tokenizer/text/alphabet.h"
#include "data/tokenizer/tokenizer.h"

#define END_OF_TEXT "<|endoftext|>"

static json_t *vocabulary(void) {
    json_t *ids = json_object();
    for (int byte = 0; byte < 256; byte++)
        json_object_set_new(ids, character_of(alphabet_character((unsigned char)byte)).text,
                            json_integer(byte));
    json_object_set_new(ids, END_OF_TEXT, json_integer(BYTES_END_OF_TEXT));
    return ids;
}

static json_t *byte_level(void) {
    return json_pack("{s:s, s:b, s:b, s:b}", "type", "ByteLevel", "add_prefix_space", false,
                     "trim_offsets", false, "use_regex", false);
}

void bytes_tokenizer_files(TokenizerFiles *files) {
    json_t *end = json_pack("{s:i, s:s, s:b, s:b, s:b, s:b, s:b}", "id", BYTES_END_OF_TEXT,
                            "content", END_OF_TEXT, "single_word", false, "lstrip", false, "rstrip",
                            false, "normalized", false, "special", true);
    tokenizer_files_set_json(files, FILE_TOKENIZER,
                             json_pack("{s:s, s:[o], s:o, s:o, s:{s:s, s:o, s:[]}}", "version",
                                       "1.0", "added_tokens", end, "pre_tokenizer", byte_level(),
                                       "decoder", byte_level(), "model", "type", "BPE", "vocab",
                                       vocabulary(), "merges"));
    tokenizer_files_set_json(files, FILE_GENERATION_CONFIG,
                             json_pack("{s:i}", "eos_token_id", BYTES_END_OF_TEXT));
    tokenizer_files_set_json(files, FILE_TOKENIZER_CONFIG,
                             json_pack("{s:s, s:s, s:[s, s]}", "tokenizer_class",
                                       "PreTrainedTokenizerFast", "eos_token", END_OF_TEXT,
                                       "model_input_names", "input_ids", "attention_mask"));
}
