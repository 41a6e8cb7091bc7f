#include "data/tokenizer/components/template.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "data/tokenizer/components/component.h"

enum { MAX_TEMPLATE_IDS = 1024 };

typedef struct {
    const Vocabulary *vocabulary;
    Template *template;
} Reader;

static Status add_special(const json_t *json, const json_t *item, const Vocabulary *vocabulary,
                          Ids *ids) {
    const char *name;
    TRY(error_context(component_string(item, "id", &name), "single"));
    const json_t *list =
        json_object_get(json_object_get(json_object_get(json, "special_tokens"), name), "ids");
    if (!json_is_array(list))
        return fail(ERROR_INPUT, "special_tokens has no ids for %.60s", name);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *id = json_array_get(list, i);
        if (!json_is_integer(id) || !vocabulary_token(vocabulary, json_integer_value(id)))
            return fail(ERROR_INPUT, "an id of %.60s is not in the vocabulary", name);
        if (ids->count == MAX_TEMPLATE_IDS)
            return fail(ERROR_INPUT, "single adds more than %d ids", MAX_TEMPLATE_IDS);
        ids_add(ids, (int32_t)json_integer_value(id));
    }
    return OK;
}

static Status check_first(const Template *template) {
    if (template->before.count + template->after.count > 0)
        return fail(ERROR_INPUT, "it is not supported twice");
    return OK;
}

static Status read_template(const json_t *json, void *target) {
    const Reader *reader = target;
    Template *template = reader->template;
    TRY(check_first(template));
    const json_t *items = json_object_get(json, "single");
    int texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i), *text = json_present(item, "Sequence");
        const char *name = json_string_value(json_object_get(text, "id"));
        if (!text)
            TRY(add_special(json, json_object_get(item, "SpecialToken"), reader->vocabulary,
                            texts ? &template->after : &template->before));
        else if (!name || strcmp(name, "A") != 0)
            return fail(ERROR_INPUT, "single may hold no sequence but A");
        texts += text != NULL;
    }
    return texts == 1 ? OK : fail(ERROR_INPUT, "single must hold the sequence A once");
}

/* It is [token, id]. */
static Status add_named(const json_t *json, const char *key, const Vocabulary *vocabulary,
                        Ids *ids) {
    const json_t *id = json_array_get(json_object_get(json, key), 1);
    if (!json_is_integer(id) || !vocabulary_token(vocabulary, json_integer_value(id)))
        return fail(ERROR_INPUT, "%s must be a token and its id in the vocabulary", key);
    ids_add(ids, (int32_t)json_integer_value(id));
    return OK;
}

static Status read_enclosing(const json_t *json, void *target) {
    const Reader *reader = target;
    TRY(check_first(reader->template));
    TRY(add_named(json, "cls", reader->vocabulary, &reader->template->before));
    return add_named(json, "sep", reader->vocabulary, &reader->template->after);
}

Status template_read(const json_t *root, const Vocabulary *vocabulary, Template *template) {
    static const ComponentType types[] = {
        {"BertProcessing", "sep cls", read_enclosing},
        {"ByteLevel", BYTE_LEVEL_KEYS, NULL},
        {"RobertaProcessing", "sep cls trim_offsets add_prefix_space", read_enclosing},
        {"TemplateProcessing", "single pair special_tokens", read_template},
    };
    return component_read(root,
                          &(ComponentKind){"post_processor", "processors", types, COUNT_OF(types)},
                          &(Reader){vocabulary, template});
}

void template_free(Template *template) {
    free(template->before.items);
    free(template->after.items);
}
