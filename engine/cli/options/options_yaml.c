/* --config, which may be a run's config.yaml: one mapping from the flags' names to their values. */
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/file.h"
#include "base/numbers.h"
#include "engine/cli/options/hint_list.h"
#include "engine/cli/options/options.h"

#define MAX_CONFIG_BYTES MIB

static const char *scalar(const yaml_node_t *node) {
    return node && node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : NULL;
}

static bool is_null(const yaml_node_t *node) {
    const char *text = scalar(node);
    return text && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

/* A list stands for its items with commas between, where the option takes several. */
static Status value_text(yaml_document_t *document, const Option *option, const yaml_node_t *node,
                         Path *text) {
    *text = path_format("%s", scalar(node) ? scalar(node) : "");
    if (scalar(node))
        return OK;
    bool fits = node->type == YAML_SEQUENCE_NODE;
    for (const yaml_node_item_t *item = fits ? node->data.sequence.items.start : NULL;
         fits && item < node->data.sequence.items.top; item++) {
        const char *part = scalar(yaml_document_get_node(document, *item));
        fits = part && (!text->text[0] || strchr(option->form, ','));
        if (fits)
            *text = path_format("%s%s%s", text->text, text->text[0] ? "," : "", part);
    }
    return fits ? OK : fail(ERROR_INPUT, "%s takes one value: %s", option->name, option->form);
}

static Status apply_items(yaml_document_t *document, const Option *option, const yaml_node_t *list,
                          Options *options) {
    for (const yaml_node_item_t *item = list->data.sequence.items.start;
         item < list->data.sequence.items.top; item++) {
        const char *text = scalar(yaml_document_get_node(document, *item));
        if (!text)
            return fail(ERROR_INPUT, "%s takes a list of %s", option->name, option->form);
        TRY(option_set(option, text, options));
    }
    return OK;
}

static Status apply_pair(CommandBit command, yaml_document_t *document,
                         const yaml_node_pair_t *pair, bool *seen, Options *options) {
    const char *name = scalar(yaml_document_get_node(document, pair->key));
    const yaml_node_t *value = yaml_document_get_node(document, pair->value);
    const Option *option;
    TRY(option_find(command, name ? name + strspn(name, "-") : "", &option));
    ptrdiff_t index = option - option_table;
    if (seen[index] || option->offset == offsetof(Options, config))
        return fail(ERROR_INPUT, "%s is given twice", option->name);
    seen[index] = true;
    if (options->origins[index] == FROM_FLAG || is_null(value))
        return OK;
    options->origins[index] = FROM_CONFIG;
    if (option->type == TYPE_TEXTS && value->type == YAML_SEQUENCE_NODE)
        return apply_items(document, option, value, options);
    Path text;
    TRY(value_text(document, option, value, &text));
    return option_set(option, text.text, options);
}

/* Before any line is applied, so that one message names all the keys that must change. */
static Status refuse_foreign_keys(CommandBit command, yaml_document_t *document,
                                  const yaml_node_t *root, const Options *options) {
    HintList hints = {0};
    bool any = false;
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         pair < root->data.mapping.pairs.top; pair++) {
        const char *key = scalar(yaml_document_get_node(document, pair->key)), *hint = NULL;
        const char *value = scalar(yaml_document_get_node(document, pair->value));
        const Option *option = NULL;
        if (!key)
            continue;
        key += strspn(key, "-");
        if (option_find(command, key, &option) != OK)
            hint = option_name_hint(command, key);
        else if (options->origins[option - option_table] != FROM_FLAG)
            hint = option_value_hint(option, value ? value : "[]");
        any |= hint != NULL;
        if (hint || !option)
            hint_list_add(&hints, key, hint ? hint : "no such option; --help lists them");
    }
    Status status = any ? hint_list_refuse(&hints) : OK;
    hint_list_free(&hints);
    return status;
}

static Status apply_document(CommandBit command, yaml_document_t *document, Options *options) {
    const yaml_node_t *root = yaml_document_get_root_node(document);
    if (!root || is_null(root))
        return OK;
    if (root->type != YAML_MAPPING_NODE)
        return fail(ERROR_INPUT, "it must hold lines such as 'seq-len: 1024'");
    TRY(refuse_foreign_keys(command, document, root, options));
    bool seen[MAX_OPTIONS] = {false};
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         pair < root->data.mapping.pairs.top; pair++)
        TRY(error_context(apply_pair(command, document, pair, seen, options), "line %zu",
                          yaml_document_get_node(document, pair->key)->start_mark.line + 1));
    return OK;
}

/* Reads one document; a later one must be empty, or it would be ignored. */
static Status read_document(CommandBit command, yaml_parser_t *parser, bool first,
                            Options *options) {
    yaml_document_t document;
    if (!yaml_parser_load(parser, &document))
        return fail(ERROR_INPUT, "line %zu is not valid YAML: %s", parser->problem_mark.line + 1,
                    parser->problem ? parser->problem : "no memory");
    const yaml_node_t *root = yaml_document_get_root_node(&document);
    Status status = OK;
    if (first)
        status = apply_document(command, &document, options);
    else if (root && !is_null(root))
        status =
            fail(ERROR_INPUT, "line %zu starts a second document", document.start_mark.line + 1);
    yaml_document_delete(&document);
    return status;
}

Status options_read_yaml(CommandBit command, const char *path, Options *options) {
    char *text;
    int64_t bytes;
    TRY(file_load(path, MAX_CONFIG_BYTES, &text, &bytes));
    yaml_parser_t parser;
    yaml_parser_initialize(&parser);
    yaml_parser_set_input_string(&parser, (const unsigned char *)text, (size_t)bytes);
    Status status = read_document(command, &parser, true, options);
    if (status == OK)
        status = read_document(command, &parser, false, options);
    yaml_parser_delete(&parser);
    free(text);
    return error_context(status, "%s", path);
}
