#include "data/chat/tuning.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/path.h"
#include "data/chat/template_sources.h"
#include "data/tokenizer/special.h"

/* In tokenizer_config.json: the token, which is "" if there is none; a list of any others that end
 * a turn; and true where no template laid the examples out. */
#define END_KEY "tessera_end_of_answer"
#define OTHER_ENDS_KEY "tessera_other_ends"
#define COMPLETIONS_KEY "tessera_completions"

/* Sets one of the templates that a configuration has by name, if it has them so. */
static bool set_among_named(const char *name, const char *source, json_t *templates) {
    if (json_is_object(templates))
        return json_object_set_new(templates, name, json_string_nocheck(source)) == 0;
    for (size_t i = json_array_size(templates); i-- > 0;) {
        const char *own = json_string_value(json_object_get(json_array_get(templates, i), "name"));
        if (own && strcmp(own, name) == 0)
            json_array_remove(templates, i);
    }
    return json_array_insert_new(
               templates, 0,
               json_pack("{s:s, s:o}", "name", name, "template", json_string_nocheck(source))) == 0;
}

static void put_template(const char *source, const char *name, TokenizerFiles *files) {
    int64_t bytes;
    char *text = json_python_bytes(source, &bytes);
    tokenizer_files_put(files, name, text, bytes);
}

static void replace_named_file(const char *name, const char *source, TokenizerFiles *files) {
    Path path = path_format(TEMPLATES_FOLDER "/%s.jinja", name);
    if (tokenizer_files_get(files, path.text).data)
        put_template(source, path.text, files);
}

/* Replaces the default template and no other. A template in a file hides all those in the
 * configuration, and old readers look only there, so the old default may not stay in it. */
static Status set_source(const char *source, TokenizerFiles *files) {
    json_t *config;
    TRY(tokenizer_files_json(files, FILE_TOKENIZER_CONFIG, &config));
    bool has_files = template_sources_are_files(files);
    bool has_named =
        set_among_named(DEFAULT_TEMPLATE, source, json_object_get(config, TEMPLATE_KEY));
    if (has_files || !has_named)
        put_template(source, tokenizer_file_name(FILE_CHAT_TEMPLATE), files);
    replace_named_file(DEFAULT_TEMPLATE, source, files);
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
    TRY(template_source_named(files, DEFAULT_TEMPLATE, &own));
    bool same = own && strcmp(own, source) == 0;
    if (own && *own && !same)
        warn_of_replacement(own, source);
    free(own);
    return same ? OK : set_source(source, files);
}

/* transformers would take a template named tool_use for conversations with tools, which were laid
 * out by `source` too. */
static Status replace_tool_template(const char *source, TokenizerFiles *files) {
    char *own;
    json_t *config;
    TRY(template_source_named(files, TOOL_TEMPLATE, &own));
    bool differs = own && strcmp(own, source) != 0;
    free(own);
    if (!differs)
        return OK;
    replace_named_file(TOOL_TEMPLATE, source, files);
    TRY(tokenizer_files_json(files, FILE_TOKENIZER_CONFIG, &config));
    if (set_among_named(TOOL_TEMPLATE, source, json_object_get(config, TEMPLATE_KEY)))
        tokenizer_files_set_json(files, FILE_TOKENIZER_CONFIG, json_incref(config));
    json_decref(config);
    return OK;
}

static Status stop_at_others(const json_t *config, const Tokenizer *tokenizer,
                             TokenizerFiles *files) {
    const json_t *others = json_object_get(config, OTHER_ENDS_KEY);
    for (size_t i = 0; i < json_array_size(others); i++) {
        const char *token = json_string_value(json_array_get(others, i));
        TRY(special_stop_at(tokenizer, token ? tokenizer_id(tokenizer, token) : NO_TOKEN, files));
    }
    return OK;
}

static void note_ends(const Chat *chat, int32_t end, const Tokenizer *tokenizer, json_t *config) {
    json_t *others = json_array();
    for (int64_t i = 1; chat && i < chat_stops(chat)->count; i++)
        json_array_append_new(
            others, json_string_nocheck(tokenizer_token(tokenizer, chat_stops(chat)->items[i])));
    json_object_set_new(
        config, END_KEY,
        json_string_nocheck(end == NO_TOKEN ? "" : tokenizer_token(tokenizer, end)));
    json_object_del(config, OTHER_ENDS_KEY);
    json_object_del(config, COMPLETIONS_KEY);
    if (json_array_size(others) > 0)
        json_object_set(config, OTHER_ENDS_KEY, others);
    if (!chat)
        json_object_set_new(config, COMPLETIONS_KEY, json_true());
    json_decref(others);
}

Status tuning_note(const Chat *chat, int32_t end, const Tokenizer *tokenizer,
                   TokenizerFiles *files) {
    json_t *config;
    const char *replacement = chat ? chat_replacement(chat) : NULL;
    if (chat && chat_caveat(chat))
        log_warning("%s", chat_caveat(chat));
    if (replacement && chat_reads(chat, "tools"))
        TRY(replace_tool_template(replacement, files));
    if (replacement)
        TRY(replace_template(replacement, files));
    TRY(tokenizer_files_json(files, FILE_TOKENIZER_CONFIG, &config));
    note_ends(chat, end, tokenizer, config);
    tokenizer_files_set_json(files, FILE_TOKENIZER_CONFIG, json_incref(config));
    Status status = stop_at_others(config, tokenizer, files);
    json_decref(config);
    TRY(status);
    return special_complete_files(tokenizer, end, files);
}

/* `noted` is the configuration in the folder. */
static Status adopt(const char *folder, const json_t *noted, const char *end,
                    TokenizerFiles *files) {
    Status status;
    TokenizerFiles data = {0};
    Tokenizer *tokenizer = NULL;
    char *theirs = NULL, *for_tools = NULL, *ours = NULL;
    bool are_chats = !json_is_true(json_object_get(noted, COMPLETIONS_KEY));
    TRY_OR_DONE(tokenizer_load(folder, &data, &tokenizer));
    TRY_OR_DONE(template_source_named(&data, DEFAULT_TEMPLATE, &theirs));
    TRY_OR_DONE(template_source_named(&data, TOOL_TEMPLATE, &for_tools));
    TRY_OR_DONE(template_source_named(files, DEFAULT_TEMPLATE, &ours));
    if (are_chats && theirs && for_tools && strcmp(theirs, for_tools) == 0)
        TRY_OR_DONE(replace_tool_template(theirs, files));
    if (theirs && (are_chats || !ours))
        TRY_OR_DONE(replace_template(theirs, files));
    TRY_OR_DONE(stop_at_others(noted, tokenizer, files));
    status = special_stop_at(tokenizer, *end ? tokenizer_id(tokenizer, end) : NO_TOKEN, files);
done:
    free(theirs);
    free(for_tools);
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
        status = adopt(folder, config, end, files);
    }
    json_decref(config);
    return status;
}
