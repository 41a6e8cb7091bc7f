#include "data/tokenizer/settings.h"

#include <stdlib.h>

#include "base/buffers.h"
#include "base/numbers.h"
#include "base/path.h"

#define DECODER_KEY "added_tokens_decoder"
#define EXTRA_KEY "extra_special_tokens"
#define ADDITIONAL_KEY "additional_special_tokens" /* its older name */
#define SPECIFIC_KEY "model_specific_special_tokens"

static const char *const standard_names[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                             "pad_token", "cls_token", "mask_token"};

/* A token is a string, or an object with the string as its content. */
static const char *content_of(const json_t *token) {
    return json_string_value(json_is_object(token) ? json_object_get(token, "content") : token);
}

static bool is_own_name(const char *key) {
    for (int i = 0; i < COUNT_OF(standard_names); i++)
        if (strcmp(key, standard_names[i]) == 0)
            return false;
    size_t length = strlen(key), suffix = strlen("_token");
    return length >= suffix && strcmp(key + length - suffix, "_token") == 0;
}

static bool lists(const json_t *list, const json_t *token) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_equal(json_array_get(list, i), token))
            return true;
    return false;
}

/* Moves the tokens that `values` has under names of the model's own into `specific`. */
static void take_specific(json_t *values, json_t *specific) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(values, next, key, value) {
        if (is_own_name(key) && json_is_string(value)) {
            json_object_set_nocheck(specific, key, value);
            json_object_del(values, key);
        }
    }
    if (json_object_update(specific, json_object_get(values, EXTRA_KEY)) == 0)
        json_object_del(values, EXTRA_KEY);
    if (json_object_size(specific) == 0)
        json_object_update(specific, json_object_get(values, SPECIFIC_KEY));
}

static void mark_special(json_t *token) {
    json_object_del(token, "__type");
    json_object_set_new(token, "special", json_true());
}

static Status merge_special_tokens_map(const TokenizerFiles *files, json_t *values,
                                       json_t *specific) {
    json_t *map, *value;
    const char *key;
    TRY(tokenizer_files_json(files, FILE_SPECIAL_TOKENS, &map));
    json_object_foreach(map, key, value) {
        bool is_extra = strcmp(key, EXTRA_KEY) == 0;
        json_t *earlier = json_object_get(values, key);
        for (size_t i = 0; i < json_array_size(value); i++)
            mark_special(json_array_get(value, i));
        if (!is_extra)
            mark_special(value);
        if (is_extra && json_object_update(specific, value) == 0)
            json_object_del(values, key);
        else if (!is_extra || json_array_extend(earlier, value) != 0)
            json_object_set_nocheck(values, key, value);
    }
    json_decref(map);
    return OK;
}

static void list_named(TokenizerSettings *settings, json_t *specific) {
    const char *key;
    json_t *value;
    for (int i = 0; i < COUNT_OF(standard_names); i++)
        if ((value = json_present(settings->values, standard_names[i])))
            json_object_set(settings->named, standard_names[i], value);
    json_object_foreach(settings->values, key, value) {
        bool is_token = json_is_string(value) || json_object_get(value, "__type") ||
                        json_object_get(value, "special");
        if (is_own_name(key) && is_token)
            json_object_set_nocheck(settings->named, key, value);
    }
    json_object_update(settings->named, specific);
}

Status settings_read(const TokenizerFiles *files, const TokenizerClass *implied,
                     TokenizerSettings *settings) {
    *settings = (TokenizerSettings){.named = json_object(), .extra = json_array()};
    TRY(tokenizer_files_json(files, FILE_TOKENIZER_CONFIG, &settings->values));
    json_t *values = settings->values;
    const char *name = json_string_value(json_object_get(values, "tokenizer_class"));
    settings->is_plain = files->class_is_overruled || (name && class_is_plain(name));
    settings->class = settings->is_plain ? NULL : name ? class_named(name) : implied;
    if (!json_object_get(values, EXTRA_KEY) && json_object_get(values, ADDITIONAL_KEY))
        json_object_set(values, EXTRA_KEY, json_object_get(values, ADDITIONAL_KEY));
    json_object_del(values, ADDITIONAL_KEY);

    Status status = OK;
    json_t *specific = json_object();
    take_specific(values, specific);
    if (!json_object_get(values, DECODER_KEY)) {
        TRY_OR_DONE(merge_special_tokens_map(files, values, specific));
        TRY_OR_DONE(tokenizer_files_json(files, FILE_ADDED_TOKENS, &settings->numbered));
    }
    if (settings->class)
        json_object_update_missing_new(values, json_loads(settings->class->defaults, 0, NULL));
    list_named(settings, specific);
    json_array_extend(
        settings->extra,
        json_object_get(values, json_object_get(values, EXTRA_KEY) ? EXTRA_KEY : ADDITIONAL_KEY));
done:
    json_decref(specific);
    return status;
}

void settings_free(TokenizerSettings *settings) {
    json_decref(settings->values);
    json_decref(settings->named);
    json_decref(settings->extra);
    json_decref(settings->numbered);
    *settings = (TokenizerSettings){0};
}

const char *settings_named_token(const TokenizerSettings *settings, const char *key) {
    return content_of(json_object_get(settings->named, key));
}

static bool is_named(const TokenizerSettings *settings, const char *content) {
    const char *key;
    json_t *token;
    json_object_foreach(settings->named, key, token) {
        if (content_of(token) && strcmp(content_of(token), content) == 0)
            return true;
    }
    return false;
}

/* A token that is added again keeps its place and takes its new settings. Unless it says otherwise,
 * a special token is found before normalising, and any other after. */
static Status add(const TokenizerSettings *settings, json_t *token, json_t *added) {
    const char *content = content_of(token);
    if (!content)
        return fail(ERROR_INPUT, "a token must be a string, or an object with a content");
    json_t *entry = json_is_object(token) ? json_copy(token) : json_object();
    bool special = json_is_string(token) || json_is_true(json_object_get(token, "special")) ||
                   is_named(settings, content);
    json_object_del(entry, "__type");
    if (!json_present(entry, "normalized"))
        json_object_set_new(entry, "normalized", json_boolean(!special));
    json_object_set_new_nocheck(added, content, entry);
    return OK;
}

/* Whether transformers takes a token of added_tokens.json for a special one. */
static bool is_declared(const TokenizerSettings *settings, const char *content) {
    const json_t *extra = json_object_get(settings->values, EXTRA_KEY);
    for (size_t i = 0; i < COUNT_OF(standard_names) + json_array_size(extra); i++) {
        const json_t *token = i < COUNT_OF(standard_names)
                                  ? json_object_get(settings->values, standard_names[i])
                                  : json_array_get(extra, i - COUNT_OF(standard_names));
        if (content_of(token) && strcmp(content_of(token), content) == 0 &&
            !json_object_get(token, "__type"))
            return true;
    }
    return false;
}

/* What added_tokens_decoder would be, from the files that came before it. */
static Status make_decoder(const TokenizerSettings *settings, json_t *own, json_t *decoder) {
    const char *content;
    json_t *value;
    json_object_foreach(settings->numbered, content, value) {
        if (!json_is_integer(value))
            return fail(ERROR_INPUT, "added_tokens.json: the id of \"%.60s\" is no whole number",
                        content);
        json_object_set_new(decoder, path_format("%lld", json_integer_value(value)).text,
                            json_pack("{s:o, s:b}", "content", json_string_nocheck(content),
                                      "normalized", !is_declared(settings, content)));
    }
    json_object_foreach(own, content, value) {
        json_int_t id = json_integer_value(json_object_get(value, "id"));
        json_object_set(decoder, path_format("%lld", id).text, value);
    }
    return OK;
}

typedef struct {
    long long id;
    json_t *token;
} Numbered;

static int by_id(const void *a, const void *b) {
    long long left = ((const Numbered *)a)->id, right = ((const Numbered *)b)->id;
    return (left > right) - (left < right);
}

/* The ids give the order alone: a new token takes the next one that is free. */
static Status add_in_order(const TokenizerSettings *settings, json_t *decoder, json_t *added) {
    if (!json_is_object(decoder))
        return fail(ERROR_INPUT, "it must be an object of ids and their tokens");
    Status status = OK;
    Numbered *tokens = NEW(Numbered, (int64_t)json_object_size(decoder) + 1);
    size_t count = 0;
    const char *key;
    json_t *token;
    json_object_foreach(decoder, key, token) {
        char *end;
        tokens[count++] = (Numbered){strtoll(key, &end, 10), token};
        if (end == key || *end)
            TRY_OR_DONE(fail(ERROR_INPUT, "\"%.60s\" is not an id", key));
    }
    qsort(tokens, count, sizeof *tokens, by_id);
    for (size_t i = 0; i < count; i++)
        TRY_OR_DONE(error_context(add(settings, tokens[i].token, added), "%lld", tokens[i].id));
done:
    free(tokens);
    return status;
}

static Status add_numbered(const TokenizerSettings *settings, json_t *own, json_t *added) {
    json_t *decoder = json_object_get(settings->values, DECODER_KEY);
    if (decoder)
        return error_context(add_in_order(settings, decoder, added), DECODER_KEY);
    if (json_object_size(settings->numbered) == 0) {
        json_object_update(added, own);
        return OK;
    }
    decoder = json_object();
    Status status = make_decoder(settings, own, decoder);
    if (status == OK)
        status = add_in_order(settings, decoder, added);
    json_decref(decoder);
    return status;
}

static Status add_special(const TokenizerSettings *settings, json_t *added) {
    Status status = OK;
    json_t *tokens = json_array(), *numbered = json_copy(added), *seen = json_array(), *token;
    const char *key;
    json_object_foreach(settings->named, key, token) {
        json_array_append(tokens, token);
    }
    json_array_extend(tokens, settings->extra);
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        const char *content = content_of(token = json_array_get(tokens, i));
        if (!content || (!json_object_get(numbered, content) && !lists(seen, token)))
            TRY_OR_DONE(error_context(add(settings, token, added), "the special tokens"));
        json_array_append(seen, token);
        if (content && settings->class && settings->class->resets_special)
            json_object_set_new_nocheck(added, content, json_object());
    }
done:
    json_decref(tokens);
    json_decref(numbered);
    json_decref(seen);
    return status;
}

Status settings_added_tokens(const TokenizerSettings *settings, const json_t *own, json_t **added) {
    *added = settings->class ? json_object() : json_copy((json_t *)own);
    TRY(add_numbered(settings, (json_t *)own, *added));
    return add_special(settings, *added);
}

static Status refuse_unsupported(const json_t *values, const json_t *root) {
    bool splits = false, fixes = false;
    TRY(json_optional_boolean(values, "split_special_tokens", &splits));
    TRY(json_optional_boolean(values, "fix_mistral_regex", &fixes));
    if (splits)
        return fail(ERROR_INPUT, "split_special_tokens is not supported");
    if (json_array_size(json_object_get(values, "fast_tokenizer_files")) > 0)
        return fail(ERROR_INPUT, "fast_tokenizer_files is not supported; name the file that is "
                                 "meant tokenizer.json, and remove the key");
    if (fixes && class_would_fix_pattern(root))
        return fail(ERROR_INPUT, "fix_mistral_regex is not supported; load the tokenizer in "
                                 "transformers and call save_pretrained() to store the fixed one");
    return OK;
}

Status settings_apply(const TokenizerSettings *settings, json_t *root) {
    const json_t *values = settings->values;
    bool prefix = true, legacy = false;
    TRY(refuse_unsupported(values, root));
    if (!settings->is_plain)
        TRY(class_set_bert_normalizer(values, root));
    TRY(json_optional_boolean(values, "add_prefix_space", &prefix));
    TRY(json_optional_boolean(values, "legacy", &legacy));
    bool says_prefix = json_present(values, "add_prefix_space");
    if (settings->class && settings->class->pipeline == PIPELINE_METASPACE) {
        if (says_prefix || json_present(values, "legacy"))
            class_set_metaspace(root, prefix, legacy);
        return OK;
    }
    if (settings->is_plain || !says_prefix || prefix == class_has_prefix(root))
        return OK;
    if (settings->class && class_set_prefix(settings->class, root, prefix))
        return OK;
    return fail(ERROR_INPUT,
                "add_prefix_space is %s, and tokenizer.json says otherwise; make the two agree",
                prefix ? "true" : "false");
}
