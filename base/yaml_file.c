#include "base/yaml_file.h"

#include <string.h>

#include "base/memory.h"

/* A data set's card with ten thousand subsets is well within these. */
enum { MAX_DEPTH = 64, MAX_VALUES = 1 << 19, MAX_NAMES = 1024, MAX_TEXT_BYTES = 64 << 20 };

typedef struct {
    int64_t depth, values, names, text_bytes;
} Size;

const char *yaml_file_scalar(const yaml_node_t *node) {
    return node && node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : NULL;
}

bool yaml_file_is_null(const yaml_node_t *node) {
    const char *text = yaml_file_scalar(node);
    return text && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

static void open_parser(const YamlText *yaml, yaml_parser_t *parser) {
    if (!yaml_parser_initialize(parser))
        memory_exhausted();
    yaml_parser_set_input_string(parser, (const unsigned char *)yaml->text, (size_t)yaml->bytes);
}

static Status check_size(const YamlText *yaml, Size size, yaml_mark_t place) {
    long long line = yaml->first_line + (int64_t)place.line;
    if (size.depth > MAX_DEPTH)
        return fail(ERROR_INPUT, "%s over %d nested levels, in line %lld", yaml->has, MAX_DEPTH,
                    line);
    if (size.names > MAX_NAMES)
        return fail(ERROR_INPUT, "%s over %d anchors, by line %lld", yaml->has, MAX_NAMES, line);
    if (size.values > MAX_VALUES || size.text_bytes > MAX_TEXT_BYTES)
        return fail(ERROR_INPUT,
                    "%s over %d values or %d MiB of text, counting what aliases repeat", yaml->has,
                    MAX_VALUES, MAX_TEXT_BYTES >> 20);
    return OK;
}

static void count_token(yaml_token_type_t type, Size *size) {
    bool opens = type == YAML_BLOCK_SEQUENCE_START_TOKEN ||
                 type == YAML_BLOCK_MAPPING_START_TOKEN || type == YAML_FLOW_SEQUENCE_START_TOKEN ||
                 type == YAML_FLOW_MAPPING_START_TOKEN;
    bool closes = type == YAML_BLOCK_END_TOKEN || type == YAML_FLOW_SEQUENCE_END_TOKEN ||
                  type == YAML_FLOW_MAPPING_END_TOKEN;
    size->depth += opens - (closes && size->depth > 0);
    size->names += type == YAML_ANCHOR_TOKEN || type == YAML_TAG_DIRECTIVE_TOKEN;
    size->values += opens || type == YAML_KEY_TOKEN || type == YAML_VALUE_TOKEN ||
                    type == YAML_BLOCK_ENTRY_TOKEN || type == YAML_FLOW_ENTRY_TOKEN ||
                    type == YAML_DOCUMENT_START_TOKEN;
}

/* Builds nothing, and leaves what is not YAML for the loading to report. */
static Status check_tokens(const YamlText *yaml) {
    yaml_parser_t parser;
    yaml_token_t token;
    Size size = {0};
    Status status = OK;
    open_parser(yaml, &parser);
    while (status == OK && yaml_parser_scan(&parser, &token) && token.type != YAML_NO_TOKEN) {
        count_token(token.type, &size);
        status = check_size(yaml, size, token.start_mark);
        yaml_token_delete(&token);
    }
    yaml_parser_delete(&parser);
    return status;
}

/* Follows aliases, as readers of the document do. */
static Status check_tree(yaml_document_t *document, int index, const YamlText *yaml, Size *size) {
    const yaml_node_t *node = yaml_document_get_node(document, index);
    size->depth++;
    size->values++;
    size->text_bytes += node->type == YAML_SCALAR_NODE ? (int64_t)node->data.scalar.length : 0;
    TRY(check_size(yaml, *size, node->start_mark));
    if (node->type == YAML_SEQUENCE_NODE)
        for (const yaml_node_item_t *item = node->data.sequence.items.start;
             item < node->data.sequence.items.top; item++)
            TRY(check_tree(document, *item, yaml, size));
    if (node->type == YAML_MAPPING_NODE)
        for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
             pair < node->data.mapping.pairs.top; pair++) {
            TRY(check_tree(document, pair->key, yaml, size));
            TRY(check_tree(document, pair->value, yaml, size));
        }
    size->depth--;
    return OK;
}

static Status load(yaml_parser_t *parser, int64_t first_line, yaml_document_t *document) {
    if (yaml_parser_load(parser, document))
        return OK;
    if (parser->error == YAML_MEMORY_ERROR)
        memory_exhausted();
    if (parser->error == YAML_READER_ERROR)
        return fail(ERROR_INPUT, "byte %zu is not valid YAML: %s; save it as UTF-8",
                    parser->problem_offset + 1, parser->problem);
    return fail(ERROR_INPUT, "line %lld is not valid YAML: %s",
                (long long)first_line + (long long)parser->problem_mark.line, parser->problem);
}

static Status refuse_more(yaml_parser_t *parser, int64_t first_line) {
    for (bool ended = false; !ended;) {
        yaml_document_t next;
        TRY(load(parser, first_line, &next));
        const yaml_node_t *root = yaml_document_get_root_node(&next);
        long long line = first_line + (int64_t)next.start_mark.line;
        ended = !root;
        bool is_empty = ended || yaml_file_is_null(root);
        yaml_document_delete(&next);
        if (!is_empty)
            return fail(ERROR_INPUT, "line %lld starts a second document", line);
    }
    return OK;
}

Status yaml_file_parse(const YamlText *yaml, yaml_document_t *document) {
    TRY(check_tokens(yaml));
    yaml_parser_t parser;
    open_parser(yaml, &parser);
    Status status = load(&parser, yaml->first_line, document);
    if (status == OK) {
        if (yaml_document_get_root_node(document))
            status = check_tree(document, 1, yaml, &(Size){0});
        if (status == OK)
            status = refuse_more(&parser, yaml->first_line);
        if (status != OK)
            yaml_document_delete(document);
    }
    yaml_parser_delete(&parser);
    return status;
}
