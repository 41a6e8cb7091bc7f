#include "data/tokenizer/components/component.h"

#include "base/path.h"

static bool lists(const char *words, const char *word) {
    while (*words) {
        size_t length = strcspn(words, " ");
        if (length == strlen(word) && strncmp(words, word, length) == 0)
            return true;
        words += length + (words[length] == ' ');
    }
    return false;
}

Status component_check_keys(const json_t *json, const char *keys) {
    if (!json_is_object(json))
        return fail(ERROR_INPUT, "it must be an object");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)json, key, value) {
        if (strcmp(key, "type") != 0 && !lists(keys, key))
            return fail(ERROR_INPUT, "the setting %.60s is not supported", key);
    }
    return OK;
}

Status component_string(const json_t *json, const char *key, const char **value) {
    const char *found = NULL;
    TRY(json_optional_string(json, key, &found));
    if (!found)
        return fail(ERROR_INPUT, "%s is missing", key);
    *value = found;
    return OK;
}

Status component_character(const json_t *json, const char *key, Character *value) {
    const char *text;
    TRY(component_string(json, key, &text));
    int64_t end = 0;
    *value = character_of(utf8_next(text, &end));
    if (!*text || text[end])
        return fail(ERROR_INPUT, "%s is \"%.60s\"; only a single character is supported", key,
                    text);
    return OK;
}

static Status refuse_type(const char *type, const ComponentKind *kind) {
    Path known = {"Sequence"};
    for (int i = 0; i < kind->type_count; i++)
        known = path_format("%s, %s", known.text, kind->types[i].type);
    return fail(ERROR_INPUT, "%.60s is not supported; these are: %s", type, known.text);
}

/* Jansson bounds the depth. */
static Status read_one(const json_t *json, const ComponentKind *kind, void *target) {
    const char *type;
    TRY(component_string(json, "type", &type));
    if (strcmp(type, "Sequence") == 0) {
        const json_t *list = json_object_get(json, kind->list_key);
        TRY(component_check_keys(json, kind->list_key));
        if (!json_is_array(list))
            return fail(ERROR_INPUT, "a Sequence needs a list of %s", kind->list_key);
        for (size_t i = 0; i < json_array_size(list); i++)
            TRY(read_one(json_array_get(list, i), kind, target));
        return OK;
    }
    for (const ComponentType *known = kind->types; known < kind->types + kind->type_count; known++)
        if (strcmp(type, known->type) == 0) {
            Status status = component_check_keys(json, known->keys);
            if (status == OK && known->read)
                status = known->read(json, target);
            return error_context(status, "%s", type);
        }
    return refuse_type(type, kind);
}

Status component_read(const json_t *root, const ComponentKind *kind, void *target) {
    const json_t *json = json_present(root, kind->key);
    return json ? error_context(read_one(json, kind, target), "%s", kind->key) : OK;
}

Status component_replace(const json_t *json, Character *from, Character *to) {
    const json_t *pattern = json_object_get(json, "pattern");
    TRY(error_context(component_check_keys(pattern, "String"), "pattern"));
    TRY(error_context(component_character(pattern, "String", from), "pattern"));
    return component_character(json, "content", to);
}

Status component_metaspace(const json_t *json, Metaspace *metaspace) {
    const char *scheme = "always";
    *metaspace = (Metaspace){.prepends = true, .splits = true};
    TRY(component_character(json, "replacement", &metaspace->replacement));
    TRY(json_optional_string(json, "prepend_scheme", &scheme));
    TRY(json_optional_boolean(json, "add_prefix_space", &metaspace->prepends));
    TRY(json_optional_boolean(json, "split", &metaspace->splits));
    if (!lists("always first never", scheme))
        return fail(ERROR_INPUT, "prepend_scheme %.60s is not supported", scheme);
    metaspace->prepends &= strcmp(scheme, "never") != 0;
    metaspace->first_only = strcmp(scheme, "first") == 0;
    return OK;
}
