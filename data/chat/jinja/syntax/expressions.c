#include "data/chat/jinja/syntax/expressions.h"

#include "base/numbers.h"
#include "data/chat/jinja/library/filters.h"
#include "data/chat/jinja/library/members.h"
#include "data/chat/jinja/library/predicates.h"

/* From the loosest to the tightest. */
typedef enum {
    LEVEL_OR,
    LEVEL_AND,
    LEVEL_NOT,
    LEVEL_COMPARISON,
    LEVEL_SUM,
    LEVEL_CONCATENATION,
    LEVEL_PRODUCT,
    LEVEL_POWER,
    LEVEL_UNARY
} Level;

static const struct {
    NodeKind kind;
    Operator first, last;
} levels[] = {
    [LEVEL_OR] = {.kind = NODE_OR},
    [LEVEL_AND] = {.kind = NODE_AND},
    [LEVEL_COMPARISON] = {NODE_COMPARISON, OPERATOR_EQUAL, OPERATOR_IN},
    [LEVEL_SUM] = {NODE_ARITHMETIC, OPERATOR_ADD, OPERATOR_SUBTRACT},
    [LEVEL_CONCATENATION] = {NODE_ARITHMETIC, OPERATOR_CONCATENATE, OPERATOR_CONCATENATE},
    [LEVEL_PRODUCT] = {NODE_ARITHMETIC, OPERATOR_MULTIPLY, OPERATOR_MODULO},
    [LEVEL_POWER] = {NODE_ARITHMETIC, OPERATOR_POWER, OPERATOR_POWER},
};

Node *parser_node(Parser *parser, NodeKind kind) {
    Node *node = HEAP_NEW(parser->heap, Node, 1);
    *node = (Node){.kind = kind, .line = parser->at->line, .value = OBJECT_NONE};
    return node;
}

static bool spells(const Lexeme *lexeme, const char *text) {
    return (lexeme->kind == LEXEME_NAME || lexeme->kind == LEXEME_SIGN) &&
           strcmp(lexeme->text, text) == 0;
}

bool parser_sees(const Parser *parser, const char *text) {
    return spells(parser->at, text);
}

bool parser_takes(Parser *parser, const char *text) {
    bool sees = parser_sees(parser, text);
    parser->at += sees;
    return sees;
}

void parser_complain(const Parser *parser, const char *wanted) {
    const char *text = parser->at->text;
    if (parser->at->kind == LEXEME_END)
        error_set("it ends where %s should come", wanted);
    else
        error_set("%.*s stands where %s should", (int)min64((int64_t)strcspn(text, "\n"), 40), text,
                  wanted);
}

Status parser_expect(Parser *parser, const char *text) {
    return parser_takes(parser, text) ? OK : parser_refuse(parser, text);
}

static Status check_depth(int depth) {
    return depth > PARSER_MAX_DEPTH
               ? fail(ERROR_INPUT, "nesting of over %d levels is not supported", PARSER_MAX_DEPTH)
               : OK;
}

Status parser_descend(Parser *parser) {
    return check_depth(++parser->depth);
}

/* A chain of filters or attributes grows a tree without any recursion in the parser, and those who
 * walk it do recurse. */
static Status measure(Node *node) {
    const Node *lists[] = {node->subject, node->condition, node->otherwise, node->items};
    for (int i = 0; i < COUNT_OF(lists); i++)
        for (const Node *child = lists[i]; child; child = child->next)
            node->height = (int)max64(node->height, child->height + 1);
    return check_depth(node->height);
}

Status parse_name(Parser *parser, NodeKind kind, Node **node) {
    if (parser->at->kind != LEXEME_NAME)
        return parser_refuse(parser, "a name");
    *node = parser_node(parser, kind);
    (*node)->value = object_text(parser->heap, parser->at++->text);
    return OK;
}

static bool is_string(const Lexeme *lexeme) {
    return lexeme->kind == LEXEME_LITERAL && lexeme->value.kind == KIND_STRING;
}

/* Strings side by side are one. */
static Status parse_literal(Parser *parser, Node **node) {
    *node = parser_node(parser, NODE_LITERAL);
    Object *value = &(*node)->value;
    for (*value = parser->at++->value; value->kind == KIND_STRING && is_string(parser->at);)
        TRY(operator_apply(parser->heap, OPERATOR_ADD, *value, parser->at++->value, value));
    return OK;
}

static Status parse_container(Parser *parser, NodeKind kind, const char *close, Node **node) {
    *node = parser_node(parser, kind);
    for (Node **tail = &(*node)->items; !parser_sees(parser, close); tail = &(*tail)->next) {
        TRY(parse_expression(parser, tail));
        if (kind == NODE_DICT) {
            TRY(parser_expect(parser, ":"));
            tail = &(*tail)->next;
            TRY(parse_expression(parser, tail));
        }
        if (!parser_takes(parser, ","))
            break;
    }
    TRY(parser_expect(parser, close));
    return measure(*node);
}

static Status parse_primary(Parser *parser, Node **node) {
    static const char *const constants[] = {"false", "true", "none", "False", "True", "None"};
    for (int i = 0; i < COUNT_OF(constants); i++)
        if (parser_takes(parser, constants[i])) {
            *node = parser_node(parser, NODE_LITERAL);
            (*node)->value = i % 3 == 2 ? OBJECT_NONE : object_boolean(i % 3);
            return OK;
        }
    if (parser->at->kind == LEXEME_NAME)
        return parse_name(parser, NODE_NAME, node);
    if (parser->at->kind == LEXEME_LITERAL)
        return parse_literal(parser, node);
    if (parser_takes(parser, "["))
        return parse_container(parser, NODE_LIST, "]", node);
    if (parser_takes(parser, "{"))
        return parse_container(parser, NODE_DICT, "}", node);
    if (!parser_takes(parser, "("))
        return parser_refuse(parser, "an expression");
    if (parser_sees(parser, ")"))
        return parse_container(parser, NODE_TUPLE, ")", node);
    TRY(parse_tuple(parser, true, node));
    return parser_expect(parser, ")");
}

static Status parse_argument(Parser *parser, Node **node) {
    if (parser_sees(parser, "*") || parser_sees(parser, "**")) {
        *node = parser_node(parser, parser_sees(parser, "*") ? NODE_UNPACK : NODE_UNPACK_NAMED);
    } else if (parser->at->kind == LEXEME_NAME && spells(parser->at + 1, "=")) {
        TRY(parse_name(parser, NODE_KEYWORD, node));
    } else {
        return parse_expression(parser, node);
    }
    parser->at++;
    TRY(parse_expression(parser, &(*node)->subject));
    return measure(*node);
}

/* After the opening bracket. Those without a name come first, and ** last. */
static Status parse_arguments(Parser *parser, Node *call) {
    bool named = false, unpacked = false;
    for (Node **tail = &call->items; !parser_sees(parser, ")"); tail = &(*tail)->next) {
        TRY(parse_argument(parser, tail));
        NodeKind kind = (*tail)->kind;
        if (kind != NODE_KEYWORD && kind != NODE_UNPACK_NAMED &&
            (unpacked || (named && kind != NODE_UNPACK)))
            return fail(ERROR_INPUT, "an argument without a name comes too late");
        named |= kind == NODE_KEYWORD;
        unpacked |= kind == NODE_UNPACK;
        if (!parser_takes(parser, ",") || kind == NODE_UNPACK_NAMED)
            break;
    }
    return parser_expect(parser, ")");
}

/* After the opening bracket. A bound that is left out is None. */
static Status parse_subscript(Parser *parser, Node *node) {
    Node **tail = &node->items;
    for (int i = 0; i < 3 && (i == 0 || node->kind == NODE_SLICE); i++, tail = &(*tail)->next) {
        bool is_there = i == 0 || parser_takes(parser, ":");
        if (is_there && !parser_sees(parser, ":") && (i == 0 || !parser_sees(parser, "]")))
            TRY(parse_expression(parser, tail));
        else
            *tail = parser_node(parser, NODE_LITERAL);
        if (parser_sees(parser, ":"))
            node->kind = NODE_SLICE;
    }
    return parser_expect(parser, "]");
}

static Status parse_attribute(Parser *parser, Node **node) {
    if (parser->at->kind == LEXEME_LITERAL && parser->at->value.kind == KIND_INTEGER) {
        *node = parser_node(parser, NODE_ITEM);
        return parse_literal(parser, &(*node)->items);
    }
    TRY(parse_name(parser, NODE_ATTRIBUTE, node));
    (*node)->is_plain_key =
        *node_name(*node) != '_' && !member_is_dict_method((*node)->value.string);
    return OK;
}

static Status parse_postfixes(Parser *parser, Node **node) {
    for (;;) {
        Node *subject = *node;
        if (parser_takes(parser, "."))
            TRY(parse_attribute(parser, node));
        else if (parser_takes(parser, "["))
            TRY(parse_subscript(parser, *node = parser_node(parser, NODE_ITEM)));
        else if (parser_takes(parser, "("))
            TRY(parse_arguments(parser, *node = parser_node(parser, NODE_CALL)));
        else
            return OK;
        (*node)->subject = subject;
        TRY(measure(*node));
    }
}

static Status parse_builtin_name(Parser *parser, NodeKind kind, Node **node) {
    TRY(parse_name(parser, kind, node));
    return parser_sees(parser, ".")
               ? fail(ERROR_INPUT, "a dot after the filter or test %.40s is not supported",
                      node_name(*node))
               : OK;
}

Status parse_filter(Parser *parser, Node **node) {
    Node *subject = *node;
    TRY(parse_builtin_name(parser, NODE_FILTER, node));
    (*node)->subject = subject;
    (*node)->builtin = filter_find(node_name(*node), (*node)->value.string->bytes);
    if (parser_takes(parser, "("))
        TRY(parse_arguments(parser, *node));
    return measure(*node);
}

static Status wrap(Parser *parser, NodeKind kind, Node **node) {
    Node *subject = *node;
    *node = parser_node(parser, kind);
    (*node)->subject = subject;
    return measure(*node);
}

/* One argument needs no brackets, so Jinja takes any name but these three for one. */
static bool sees_bare_argument(const Parser *parser) {
    return parser->at->kind == LEXEME_NAME
               ? !parser_sees(parser, "else") && !parser_sees(parser, "or") &&
                     !parser_sees(parser, "and")
               : parser->at->kind == LEXEME_LITERAL || parser_sees(parser, "[") ||
                     parser_sees(parser, "{");
}

static Status parse_test(Parser *parser, Node **node) {
    Node *subject = *node;
    bool negated = parser_takes(parser, "not");
    TRY(parse_builtin_name(parser, NODE_TEST, node));
    Node *test = *node;
    test->subject = subject;
    test->builtin = builtin_find(predicates, node_name(test), test->value.string->bytes);
    if (parser_takes(parser, "(")) {
        TRY(parse_arguments(parser, test));
    } else if (sees_bare_argument(parser)) {
        TRY(parse_primary(parser, &test->items));
        TRY(parse_postfixes(parser, &test->items));
    }
    TRY(measure(test));
    return negated ? wrap(parser, NODE_NOT, node) : OK;
}

static Status parse_signed(Parser *parser, Node **node) {
    bool negates = parser_takes(parser, "-");
    if (!negates && !parser_takes(parser, "+")) {
        TRY(parse_primary(parser, node));
        return parse_postfixes(parser, node);
    }
    TRY(parser_descend(parser));
    TRY(parse_signed(parser, node));
    parser->depth--;
    return wrap(parser, negates ? NODE_MINUS : NODE_PLUS, node);
}

static Status parse_unary(Parser *parser, Node **node) {
    TRY(parse_signed(parser, node));
    for (;;) {
        if (parser_takes(parser, "|")) {
            TRY(parse_filter(parser, node));
        } else if (parser_takes(parser, "is")) {
            TRY(parse_test(parser, node));
        } else if (parser_takes(parser, "(")) {
            TRY(wrap(parser, NODE_CALL, node));
            TRY(parse_arguments(parser, *node));
            TRY(measure(*node));
        } else {
            return OK;
        }
    }
}

static bool takes_operator(Parser *parser, Level level, Operator *found) {
    if (level <= LEVEL_AND)
        return parser_takes(parser, level == LEVEL_OR ? "or" : "and");
    for (*found = levels[level].first; *found <= levels[level].last; ++*found)
        if (parser_takes(parser, operator_signs[*found]))
            return true;
    bool is_not_in =
        level == LEVEL_COMPARISON && parser_sees(parser, "not") && spells(parser->at + 1, "in");
    *found = OPERATOR_NOT_IN;
    parser->at += is_not_in ? 2 : 0;
    return is_not_in;
}

static Status parse_level(Parser *parser, Level level, Node **node) {
    if (level == LEVEL_UNARY)
        return parse_unary(parser, node);
    if (level == LEVEL_NOT && parser_takes(parser, "not")) {
        TRY(parser_descend(parser));
        TRY(parse_level(parser, level, node));
        parser->depth--;
        return wrap(parser, NODE_NOT, node);
    }
    TRY(parse_level(parser, level + 1, node));
    Node *first = *node, *last = first;
    for (Operator found = 0; level != LEVEL_NOT && takes_operator(parser, level, &found);) {
        TRY(parse_level(parser, level + 1, &last->next));
        last = last->next;
        last->joined_by = found;
    }
    if (last == first)
        return OK;
    *node = parser_node(parser, levels[level].kind);
    (*node)->items = first;
    return measure(*node);
}

static Status parse_with(Parser *parser, bool conditionals, Node **node) {
    TRY(parser_descend(parser));
    TRY(parse_level(parser, LEVEL_OR, node));
    while (conditionals && parser_takes(parser, "if")) {
        TRY(wrap(parser, NODE_CONDITIONAL, node));
        TRY(parse_level(parser, LEVEL_OR, &(*node)->condition));
        if (parser_takes(parser, "else"))
            TRY(parse_expression(parser, &(*node)->otherwise));
        TRY(measure(*node));
    }
    parser->depth--;
    return OK;
}

Status parse_expression(Parser *parser, Node **node) {
    return parse_with(parser, true, node);
}

Status parse_tuple(Parser *parser, bool conditionals, Node **node) {
    TRY(parse_with(parser, conditionals, node));
    if (!parser_sees(parser, ","))
        return OK;
    Node *last = *node;
    *node = parser_node(parser, NODE_TUPLE);
    (*node)->items = last;
    for (; parser_takes(parser, ",") && !parser_sees(parser, ")") &&
           parser->at->kind != LEXEME_OUTPUT_END && parser->at->kind != LEXEME_BLOCK_END;
         last = last->next)
        TRY(parse_with(parser, conditionals, &last->next));
    return measure(*node);
}
