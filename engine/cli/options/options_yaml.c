/* --config, which may be a run's config.yaml: one mapping from the flags' names to their values. */
#include <resolv.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffers.h"
#include "base/file.h"
#include "base/numbers.h"
#include "base/yaml_file.h"
#include "engine/cli/options/hint_list.h"
#include "engine/cli/options/options.h"

/* The longest command line fits, with every byte escaped. */
#define MAX_CONFIG_BYTES (16 * MIB)

static Status add_scalar(const Option *option, const yaml_node_t *node, Text *text) {
    int64_t start = text->bytes;
    text_add(text, yaml_file_scalar(node), (int64_t)node->data.scalar.length);
    if (strcmp((const char *)node->tag, BINARY_TAG) == 0) {
        int bytes = b64_pton(yaml_file_scalar(node), (unsigned char *)text->data + start,
                             node->data.scalar.length);
        if (bytes < 0)
            return fail(ERROR_INPUT, "%s is marked !!binary, and is not base64", option->name);
        text->data[text->bytes = start + bytes] = '\0';
    }
    return memchr(text->data + start, 0, (size_t)(text->bytes - start))
               ? fail(ERROR_INPUT, "%s holds a NUL character", option->name)
               : OK;
}

/* A list stands for its items with commas between, where the option takes several. */
static Status value_text(yaml_document_t *document, const Option *option, const yaml_node_t *node,
                         Text *text) {
    text_add(text, "", 0);
    if (yaml_file_scalar(node))
        return add_scalar(option, node, text);
    bool fits = node->type == YAML_SEQUENCE_NODE;
    for (const yaml_node_item_t *item = fits ? node->data.sequence.items.start : NULL;
         fits && item < node->data.sequence.items.top; item++) {
        const yaml_node_t *part = yaml_document_get_node(document, *item);
        fits = yaml_file_scalar(part) && (!text->bytes || strchr(option->form, ','));
        text_add(text, ",", text->bytes > 0);
        if (fits)
            TRY(add_scalar(option, part, text));
    }
    return fits ? OK : fail(ERROR_INPUT, "%s takes one value: %s", option->name, option->form);
}

static Status apply_value(yaml_document_t *document, const Option *option, const yaml_node_t *node,
                          Options *options) {
    Text text = {0};
    Status status = value_text(document, option, node, &text);
    if (status == OK)
        status = option_set(option, text.data, options);
    free(text.data);
    return status;
}

static Status apply_items(yaml_document_t *document, const Option *option, const yaml_node_t *list,
                          Options *options) {
    for (const yaml_node_item_t *item = list->data.sequence.items.start;
         item < list->data.sequence.items.top; item++) {
        const yaml_node_t *node = yaml_document_get_node(document, *item);
        if (!yaml_file_scalar(node))
            return fail(ERROR_INPUT, "%s takes a list of %s", option->name, option->form);
        TRY(apply_value(document, option, node, options));
    }
    return OK;
}

static Status apply_pair(CommandBit command, yaml_document_t *document,
                         const yaml_node_pair_t *pair, bool *seen, Options *options) {
    const char *name = yaml_file_scalar(yaml_document_get_node(document, pair->key));
    const yaml_node_t *value = yaml_document_get_node(document, pair->value);
    const Option *option;
    TRY(option_find(command, name ? name + strspn(name, "-") : "", &option));
    ptrdiff_t index = option - option_table;
    if (seen[index] || option->offset == offsetof(Options, config))
        return fail(ERROR_INPUT, "%s is given twice", option->name);
    seen[index] = true;
    if (options->origins[index] == FROM_FLAG || yaml_file_is_null(value))
        return OK;
    options->origins[index] = FROM_CONFIG;
    if (option->type == TYPE_TEXTS && value->type == YAML_SEQUENCE_NODE)
        return apply_items(document, option, value, options);
    return apply_value(document, option, value, options);
}

/* Before any line is applied, so that one message names all the keys that must change. */
static Status refuse_foreign_keys(CommandBit command, yaml_document_t *document,
                                  const yaml_node_t *root, const Options *options) {
    HintList hints = {0};
    bool any = false;
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         pair < root->data.mapping.pairs.top; pair++) {
        const char *key = yaml_file_scalar(yaml_document_get_node(document, pair->key)),
                   *hint = NULL;
        const char *value = yaml_file_scalar(yaml_document_get_node(document, pair->value));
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
    if (!root || yaml_file_is_null(root))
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

Status options_read_yaml(CommandBit command, const char *path, Options *options) {
    char *text;
    int64_t bytes;
    TRY(file_load(path, MAX_CONFIG_BYTES, &text, &bytes));
    yaml_document_t document;
    const char *outer = memory_note_reading(path);
    Status status = yaml_file_parse(&(YamlText){text, bytes, 1, "it has"}, &document);
    if (status == OK) {
        status = apply_document(command, &document, options);
        yaml_document_delete(&document);
    }
    memory_note_reading(outer);
    free(text);
    return error_context(status, "%s", path);
}
