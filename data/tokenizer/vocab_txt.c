#include "data/tokenizer/vocab_txt.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "base/unicode.h"
#include "data/tokenizer/components/wordpiece.h"
#include "data/tokenizer/settings.h"

static const char PIPELINE[] =
    "{\"version\": \"1.0\","
    " \"normalizer\": {\"type\": \"BertNormalizer\", \"clean_text\": true,"
    "   \"handle_chinese_chars\": true, \"strip_accents\": null, \"lowercase\": true},"
    " \"pre_tokenizer\": {\"type\": \"BertPreTokenizer\"},"
    " \"post_processor\": {\"type\": \"BertProcessing\"},"
    " \"decoder\": {\"type\": \"WordPiece\", \"prefix\": \"##\", \"cleanup\": true},"
    " \"model\": {\"type\": \"WordPiece\", \"continuing_subword_prefix\": \"##\"}}";

/* As in the tokenizers library, white space at a line's end does not count, and a token that is
 * listed twice has its last id. */
static Status read_tokens(NamedFile file, json_t *vocabulary) {
    const char *text = file.data;
    if (!utf8_is_valid(text, file.bytes) || memchr(text, 0, (size_t)file.bytes))
        return fail(ERROR_INPUT, "it is not text in UTF-8");
    if (!memchr(text, '\n', (size_t)file.bytes))
        return fail(ERROR_INPUT, "%s; it needs a token on each line",
                    file.bytes ? "it has no line feeds" : "it is empty");
    Text token = {0};
    int64_t at = unicode_byte_order_mark(text, file.bytes).bytes;
    for (int64_t id = 0; at < file.bytes; id++) {
        const char *newline = memchr(text + at, '\n', (size_t)(file.bytes - at));
        int64_t line_end = newline ? newline - text : file.bytes, end = line_end;
        for (int64_t last = end; end > at && unicode_is_white_space(utf8_previous(text, &last));)
            end = last;
        token.bytes = 0;
        text_add(&token, text + at, end - at);
        json_object_set_new(vocabulary, token.data, json_integer(id));
        at = line_end + 1;
    }
    free(token.data);
    return OK;
}

/* BertTokenizer lowers the case unless it is told not to, which would waste a cased vocabulary. */
static Status check_case(const json_t *values, const json_t *vocabulary) {
    if (json_present(values, "do_lower_case") || !json_object_get(vocabulary, "A"))
        return OK;
    return fail(ERROR_INPUT,
                "it has capital letters, and nothing says whether to lower the case of text; put "
                "{\"do_lower_case\": false} or true in a tokenizer_config.json beside it");
}

static Status special_token(const TokenizerSettings *settings, const json_t *vocabulary,
                            const char *key, json_t *added, json_t **pair) {
    const char *token = settings_named_token(settings, key);
    int32_t id = token ? vocabulary_find(vocabulary, token) : NO_TOKEN;
    if (id == NO_TOKEN)
        return fail(ERROR_INPUT, "it lacks the %s %.60s", key, token ? token : "");
    json_array_append_new(added, json_pack("{s:i, s:s, s:b, s:b, s:b, s:b, s:b}", "id", id,
                                           "content", token, "single_word", false, "lstrip", false,
                                           "rstrip", false, "normalized", false, "special", true));
    *pair = json_pack("[s, i]", token, id);
    return OK;
}

static Status describe(const TokenizerSettings *settings, json_t *vocabulary, json_t **root) {
    enum { PAD, UNKNOWN, FIRST, SEPARATOR, MASK, ROLES };
    static const char *const keys[ROLES] = {"pad_token", "unk_token", "cls_token", "sep_token",
                                            "mask_token"};
    Status status = OK;
    json_t *added = json_array(), *tokens[ROLES] = {0};
    for (int role = 0; role < ROLES; role++)
        TRY_OR_DONE(special_token(settings, vocabulary, keys[role], added, &tokens[role]));
    *root = json_loads(PIPELINE, 0, NULL);
    json_t *model = json_object_get(*root, "model");
    json_object_set(*root, "added_tokens", added);
    json_object_set(json_object_get(*root, "post_processor"), "cls", tokens[FIRST]);
    json_object_set(json_object_get(*root, "post_processor"), "sep", tokens[SEPARATOR]);
    json_object_set(model, "unk_token", json_array_get(tokens[UNKNOWN], 0));
    json_object_set_new(model, "max_input_chars_per_word", json_integer(WORDPIECE_CHARACTERS));
    json_object_set(model, "vocab", vocabulary);
    status = settings_apply(settings, *root);
done:
    for (int role = 0; role < ROLES; role++)
        json_decref(tokens[role]);
    json_decref(added);
    return status;
}

static Status convert(NamedFile file, TokenizerFiles *files) {
    Status status;
    TokenizerSettings settings;
    json_t *vocabulary = json_object(), *root = NULL;
    const TokenizerClass *bert = class_named("BertTokenizer");
    TRY_OR_DONE(settings_read(files, bert, &settings));
    if (settings.class != bert)
        TRY_OR_DONE(fail(ERROR_INPUT, "it is read only for BertTokenizer; write a tokenizer.json "
                                      "with AutoTokenizer's save_pretrained() in transformers"));
    TRY_OR_DONE(read_tokens(file, vocabulary));
    TRY_OR_DONE(describe(&settings, vocabulary, &root));
    TRY_OR_DONE(check_case(settings.values, vocabulary));
    tokenizer_files_set_json(files, FILE_TOKENIZER, json_incref(root));
done:
    json_decref(root);
    json_decref(vocabulary);
    settings_free(&settings);
    return status;
}

Status vocab_txt_convert(TokenizerFiles *files) {
    NamedFile file = tokenizer_files_get(files, VOCAB_TXT);
    if (files->data[FILE_TOKENIZER] || !file.data)
        return OK;
    return error_context(convert(file, files), VOCAB_TXT);
}
