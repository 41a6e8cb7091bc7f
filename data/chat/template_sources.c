#include "data/chat/template_sources.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/numbers.h"
#include "base/unicode.h"
#include "data/chat/jinja/jinja.h"

#define SUFFIX ".jinja"

/* After `begin`, a turn is `open`, the role, `close`, the content, `end` and `after`. */
typedef struct {
    const char *flag, *name;
    const char *begin, *open, *close, *end, *after;
    bool trims;
} BuiltIn;

static const BuiltIn built_ins[] = {
    {"chatml", "ChatML", "", "<|im_start|>", "\n", "<|im_end|>", "\n", false},
    {"llama3", "Llama 3", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>\n\n",
     "<|eot_id|>", "", true},
};

bool template_sources_are_files(const TokenizerFiles *files) {
    for (int i = 0; i < files->other_count; i++)
        if (strchr(files->others[i].name, '/'))
            return true;
    return files->data[FILE_CHAT_TEMPLATE] != NULL;
}

/* Those that `named` has already stay. */
static void add_named(const char *name, json_t *source, json_t *named) {
    if (name && json_is_string(source) && !json_object_get(named, name))
        json_object_set_nocheck(named, name, source);
}

static void add_file(const char *name, const char *data, int64_t bytes, json_t *named) {
    Text spelt = {0};
    text_add(&spelt, "", 0);
    for (int64_t i = 0; i < bytes; i++)
        text_add(&spelt, data[i] ? data + i : SPELT_NUL, data[i] ? 1 : (int64_t)strlen(SPELT_NUL));
    json_t *source = json_string_nocheck(spelt.data);
    add_named(name, source, named);
    json_decref(source);
    free(spelt.data);
}

/* A configuration has one template, a list of them with their names, or an object of them. */
static Status add_configured(const TokenizerFiles *files, TokenizerFile file, json_t *named) {
    json_t *config, *source;
    const char *name;
    TRY(tokenizer_files_json(files, file, &config));
    json_t *value = json_object_get(config, TEMPLATE_KEY);
    add_named(DEFAULT_TEMPLATE, value, named);
    json_object_foreach(value, name, source) add_named(name, source, named);
    for (size_t i = json_array_size(value); i-- > 0;)
        add_named(json_string_value(json_object_get(json_array_get(value, i), "name")),
                  json_object_get(json_array_get(value, i), "template"), named);
    json_decref(config);
    return OK;
}

/* Fills an object with the tokenizer's templates by name. As in transformers, a default.jinja among
 * the named ones wins over chat_template.jinja. */
static Status list_templates(const TokenizerFiles *files, json_t *named) {
    for (const NamedFile *file = files->others; file && file < files->others + files->other_count;
         file++)
        if (strchr(file->name, '/') && file->data) {
            Path name = path_name(file->name);
            name.text[strlen(name.text) - strlen(SUFFIX)] = '\0';
            add_file(name.text, file->data, file->bytes, named);
        }
    if (files->data[FILE_CHAT_TEMPLATE])
        add_file(DEFAULT_TEMPLATE, files->data[FILE_CHAT_TEMPLATE],
                 files->bytes[FILE_CHAT_TEMPLATE], named);
    if (!json_object_get(named, DEFAULT_TEMPLATE))
        TRY(add_configured(files, FILE_TOKENIZER_CONFIG, named));
    return json_object_get(named, DEFAULT_TEMPLATE)
               ? OK
               : add_configured(files, FILE_CHAT_TEMPLATE_JSON, named);
}

static char *copy_of(const json_t *named, const char *name) {
    const char *source = json_string_value(json_object_get(named, name));
    return source ? memory_format("%s", source) : NULL;
}

Status template_source_named(const TokenizerFiles *files, const char *name, char **source) {
    json_t *named = json_object();
    Status status = list_templates(files, named);
    *source = status == OK ? copy_of(named, name) : NULL;
    json_decref(named);
    return status;
}

static bool has_tokens(const Tokenizer *tokenizer, const BuiltIn *layout) {
    return tokenizer_is_added(tokenizer, layout->open) &&
           tokenizer_is_added(tokenizer, layout->end);
}

static Status take_built_in(const Tokenizer *tokenizer, const BuiltIn *layout,
                            TemplateChoice *choice) {
    if (!has_tokens(tokenizer, layout))
        return fail(ERROR_INPUT,
                    "the %s chat template needs the tokens %s and %s in the tokenizer; --add-token "
                    "adds one",
                    layout->name, layout->open, layout->end);
    choice->source =
        memory_format("%s{%% for turn in messages %%}%s{{ turn.role }}%s{{ turn.content%s }}%s%s"
                      "{%% endfor %%}{%% if add_generation_prompt %%}%sassistant%s{%% endif %%}",
                      layout->begin, layout->open, layout->close, layout->trims ? " | trim" : "",
                      layout->end, layout->after, layout->open, layout->close);
    choice->described = memory_format("in the plain %s template", layout->name);
    return OK;
}

static Path names_of(json_t *named) {
    Path list = {""};
    const char *name;
    json_t *source;
    json_object_foreach(named, name, source) list =
        path_format("%s%s%.60s", list.text, *list.text ? ", " : "", name);
    return list;
}

static Status choose_own(const Tokenizer *tokenizer, json_t *named, TemplateChoice *choice) {
    if (json_object_get(named, DEFAULT_TEMPLATE)) {
        *choice = (TemplateChoice){copy_of(named, DEFAULT_TEMPLATE), copy_of(named, TOOL_TEMPLATE),
                                   memory_format("by the tokenizer's template"), true};
        return OK;
    }
    if (json_object_size(named) > 0)
        return fail(ERROR_INPUT,
                    "none of the tokenizer's chat templates is the default; give "
                    "--chat-template with one of their names: %.200s",
                    names_of(named).text);
    for (int i = 0; i < COUNT_OF(built_ins); i++)
        if (has_tokens(tokenizer, &built_ins[i]))
            return take_built_in(tokenizer, &built_ins[i], choice);
    return fail(ERROR_INPUT,
                "the tokenizer has no chat template, nor the tokens of ChatML or Llama 3. Use one "
                "that has, give --chat-template FILE, or give rows of input_ids and labels");
}

static Status take_file(const char *path, json_t *named, TemplateChoice *choice) {
    int64_t bytes;
    if (!path_exists(path))
        return fail(
            ERROR_INPUT,
            "--chat-template is '%s'; it takes auto, chatml, llama3, a file that exists, or "
            "the name of one of the tokenizer's templates (%.200s)",
            path, json_object_size(named) ? names_of(named).text : "it has none");
    TRY(error_context(file_load(path, JINJA_MAX_SOURCE_BYTES, &choice->source, &bytes),
                      "--chat-template"));
    if ((int64_t)strlen(choice->source) < bytes || !utf8_is_valid(choice->source, bytes))
        return fail(ERROR_INPUT, "--chat-template %s is not text in UTF-8", path);
    choice->described = memory_format("by the template in %s", path);
    return OK;
}

static Status choose_among(const Tokenizer *tokenizer, json_t *named, const char *name,
                           TemplateChoice *choice) {
    if (!name)
        return choose_own(tokenizer, named, choice);
    for (int i = 0; i < COUNT_OF(built_ins); i++)
        if (strcasecmp(name, built_ins[i].flag) == 0)
            return take_built_in(tokenizer, &built_ins[i], choice);
    if (!(choice->source = copy_of(named, name)))
        return take_file(name, named, choice);
    choice->described = memory_format("by the tokenizer's template %s", name);
    return OK;
}

Status template_choose(const Tokenizer *tokenizer, const TokenizerFiles *files, const char *name,
                       TemplateChoice *choice) {
    *choice = (TemplateChoice){0};
    json_t *named = json_object();
    Status status = list_templates(files, named);
    if (status == OK)
        status = choose_among(tokenizer, named, name, choice);
    json_decref(named);
    return status;
}

void template_choice_free(TemplateChoice *choice) {
    free(choice->source);
    free(choice->tool_source);
    free(choice->described);
    *choice = (TemplateChoice){0};
}
