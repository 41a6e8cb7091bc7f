#include "data/chat/tuning.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/path.h"
#include "data/chat/chat_template.h"
#include "data/tokenizer/special.h"

/* In tokenizer_config.json. The second is true where no template laid the examples out. */
#define END_KEY "tessera_end_of_answer"
#define COMPLETIONS_KEY "tessera_completions"

static bool has_template_files(const TokenizerFiles *files) {
    for (int i = 0; i < files->other_count; i++)
        if (strchr(files->others[i].name, '/'))
            return true;
    return files->data[FILE_CHAT_TEMPLATE] != NULL;
}

/* Sets the default among the templates that a configuration has by name, if it has them so. */
static bool set_among_named(const char *source, json_t *templates) {
    if (json_is_object(templates))
        return json_object_set_new(templates, "default", json_string_nocheck(source)) == 0;
    for (size_t i = json_array_size(templates); i-- > 0;) {
        const char *name = json_string_value(json_object_get(json_array_get(templates, i), "name"));
        if (name && strcmp(name, "default") == 0)
            json_array_remove(templates, i);
    }
    return json_array_insert_new(templates, 0,
                                 json_pack("{s:s, s:o}", "name", "default", "template",
                                           json_string_nocheck(source))) == 0;
}

static void put_template(const char *source, const char *name, TokenizerFiles *files) {
    int64_t bytes;
    char *text = json_python_bytes(source, &bytes);
    tokenizer_files_put(files, name, text, bytes);
}

/* Replaces the default template and no other. A template in a file hides all those in the
 * configuration, and old readers look only there, so the old default may not stay in it. */
static Status set_source(const char *source, TokenizerFiles *files) {
    json_t *config;
    TRY(tokenizer_files_json(files, FILE_TOKENIZER_CONFIG, &config));
    bool has_files = has_template_files(files);
    bool has_named = set_among_named(source, json_object_get(config, TEMPLATE_KEY));
    if (has_files || !has_named)
        put_template(source, tokenizer_file_name(FILE_CHAT_TEMPLATE), files);
    if (tokenizer_files_get(files, DEFAULT_TEMPLATE_NAME).data)
        put_template(source, DEFAULT_TEMPLATE_NAME, files);
    tokenizer_files_put(files, tokenizer_file_name(FILE_CHAT_TEMPLATE_JSON), NULL, 0);
    if (has_named || json_object_del(config, TEMPLATE_KEY) == 0)
        tokenizer_files_set_json(files, FILE_TOKENIZER_CONFIG, json_incref(config));
    json_decref(config);
    return OK;
}

/* train meets one replacement several times: in preparing each input, and in adopting it. */
static void warn_of_replacement(const char *own, const char *source) {
    static _Atomic uint64_t last;
    uint64_t key = XXH3_64bits_withSeed(own, strlen(own), XXH3_64bits(source, strlen(source)));
    if (atomic_exchange(&last, key) != key)
        log_warning("the model's chat template (%zu bytes) is replaced by the one that the data is "
                    "laid out in (%zu bytes), so an export loses whatever else it did, such as "
                    "tools or a default system prompt; to keep it, use the model's own tokenizer "
                    "and leave out --chat-template",
                    strlen(own), strlen(source));
}

/* Does nothing to files that already have this template. */
static Status replace_template(const char *source, TokenizerFiles *files) {
    char *own;
    TRY(chat_template_source(files, &own));
    bool same = own && strcmp(own, source) == 0;
    if (own && *own && !same)
        warn_of_replacement(own, source);
    free(own);
    return same ? OK : set_source(source, files);
}

Status tuning_note(const Chat *chat, int32_t end, const Tokenizer *tokenizer,
                   TokenizerFiles *files) {
    json_t *config;
    if (chat && chat_replacement(chat))
        TRY(replace_template(chat_replacement(chat), files));
    TRY(tokenizer_files_json(files, FILE_TOKENIZER_CONFIG, &config));
    json_object_set_new(config, END_KEY, json_string_nocheck(tokenizer_token(tokenizer, end)));
    json_object_del(config, COMPLETIONS_KEY);
    if (!chat)
        json_object_set_new(config, COMPLETIONS_KEY, json_true());
    tokenizer_files_set_json(files, FILE_TOKENIZER_CONFIG, config);
    return special_complete_files(tokenizer, end, files);
}

static Status adopt(const char *folder, const char *end, bool are_chats, TokenizerFiles *files) {
    Status status;
    TokenizerFiles data = {0};
    Tokenizer *tokenizer = NULL;
    char *theirs = NULL, *ours = NULL;
    TRY_OR_DONE(tokenizer_load(folder, &data, &tokenizer));
    TRY_OR_DONE(chat_template_source(&data, &theirs));
    TRY_OR_DONE(chat_template_source(files, &ours));
    if (theirs && (are_chats || !ours))
        TRY_OR_DONE(replace_template(theirs, files));
    status = special_stop_at(tokenizer, tokenizer_id(tokenizer, end), files);
done:
    free(theirs);
    free(ours);
    tokenizer_close(tokenizer);
    tokenizer_files_free(&data);
    return status;
}

Status tuning_adopt(const char *folder, const json_t *model_config, TokenizerFiles *files) {
    const char *name = tokenizer_file_name(FILE_TOKENIZER_CONFIG);
    Path path = path_join(folder, name);
    json_t *config = NULL;
    if (!path_exists(path.text) || !tokenizer_files_have_vocabulary(files))
        return OK;
    TokenizerFiles own = {0};
    Status status = tokenizer_files_load(path.text, name, &own);
    if (status == OK)
        status = tokenizer_files_json(&own, FILE_TOKENIZER_CONFIG, &config);
    tokenizer_files_free(&own);
    TRY(status);
    const char *end = json_string_value(json_object_get(config, END_KEY));
    if (end) {
        tokenizer_files_default_generation(files, model_config);
        status = adopt(folder, end, !json_is_true(json_object_get(config, COMPLETIONS_KEY)), files);
    }
    json_decref(config);
    return status;
}
