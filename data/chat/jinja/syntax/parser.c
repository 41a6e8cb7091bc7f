#include "data/chat/jinja/syntax/parser.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "data/chat/jinja/syntax/expressions.h"

/* `in_loop` says whether break and continue may stand there. */
typedef Status Statement(Parser *parser, bool in_loop, Node **node);

static Status parse_statements(Parser *parser, bool in_loop, Node **first);

static Status expect_kind(Parser *parser, LexemeKind kind, const char *wanted) {
    if (parser->at->kind != kind)
        return parser_refuse(parser, wanted);
    parser->at++;
    return OK;
}

/* From the end of the opening tag to the name in the closing one. */
static Status parse_body(Parser *parser, bool in_loop, Node **body) {
    parser_takes(parser, ":");
    TRY(expect_kind(parser, LEXEME_BLOCK_END, "%}"));
    TRY(parser_descend(parser));
    TRY(parse_statements(parser, in_loop, body));
    parser->depth--;
    return OK;
}

static Status parse_variable(Parser *parser, Node **node) {
    static const char *const reserved[] = {"true",  "false", "none", "True",
                                           "False", "None",  "loop"};
    for (int i = 0; i < COUNT_OF(reserved); i++)
        if (parser_sees(parser, reserved[i]))
            return fail(ERROR_INPUT, "assigning to %s is not supported", reserved[i]);
    return parse_name(parser, NODE_NAME, node);
}

/* A name, or a tuple of targets. */
static Status parse_target(Parser *parser, Node **node) {
    Node *tuple = parser_node(parser, NODE_TUPLE);
    bool has_comma = false;
    TRY(parser_descend(parser));
    for (Node **tail = &tuple->items; !has_comma || !parser_sees(parser, ")");
         tail = &(*tail)->next) {
        bool has_brackets = parser_takes(parser, "(");
        TRY(has_brackets ? parse_target(parser, tail) : parse_variable(parser, tail));
        TRY(has_brackets ? parser_expect(parser, ")") : OK);
        if (!parser_takes(parser, ","))
            break;
        has_comma = true;
    }
    parser->depth--;
    *node = has_comma ? tuple : tuple->items;
    return OK;
}

static Status parse_if(Parser *parser, bool in_loop, Node **node) {
    *node = parser_node(parser, NODE_IF);
    Node **tail = &(*node)->items;
    do {
        *tail = parser_node(parser, NODE_BRANCH);
        TRY(parse_tuple(parser, false, &(*tail)->condition));
        TRY(parse_body(parser, in_loop, &(*tail)->body));
        tail = &(*tail)->next;
    } while (parser_takes(parser, "elif"));
    if (parser_takes(parser, "else")) {
        *tail = parser_node(parser, NODE_BRANCH);
        TRY(parse_body(parser, in_loop, &(*tail)->body));
    }
    return parser_expect(parser, "endif");
}

/* The filter has its own copy of the target, since its scope is not the body's. */
static Status parse_for(Parser *parser, bool in_loop, Node **node) {
    Node *loop = *node = parser_node(parser, NODE_FOR);
    Parser again = *parser;
    loop->body = parser_node(parser, NODE_SCOPE);
    TRY(parse_target(parser, &loop->body->items));
    Node *state = loop->body->items->next = parser_node(parser, NODE_NAME);
    state->value = object_text(parser->heap, "loop");
    TRY(parser_expect(parser, "in"));
    TRY(parse_tuple(parser, false, &loop->subject));
    if (parser_takes(parser, "if")) {
        loop->condition = parser_node(parser, NODE_SCOPE);
        TRY(parse_target(&again, &loop->condition->items));
        TRY(parse_expression(parser, &loop->condition->subject));
    }
    if (parser_sees(parser, "recursive"))
        return fail(ERROR_INPUT, "recursive loops are not supported");
    TRY(parse_body(parser, true, &loop->body->body));
    if (parser_takes(parser, "else")) {
        loop->otherwise = parser_node(parser, NODE_SCOPE);
        TRY(parse_body(parser, in_loop, &loop->otherwise->body));
    }
    return parser_expect(parser, "endfor");
}

static Status parse_capture(Parser *parser, bool begins_with_filter, const char *end, Node **node) {
    *node = parser_node(parser, NODE_CAPTURE);
    Node *scope = (*node)->body = parser_node(parser, NODE_SCOPE);
    for (bool due = begins_with_filter; due || parser_takes(parser, "|"); due = false)
        TRY(parse_filter(parser, &scope->subject));
    TRY(parse_body(parser, false, &scope->body));
    return parser_expect(parser, end);
}

static Status parse_set(Parser *parser, bool in_loop, Node **node) {
    (void)in_loop;
    Node *set = *node = parser_node(parser, NODE_SET);
    TRY(parse_target(parser, &set->target));
    if (set->target->kind == NODE_NAME && parser_takes(parser, ".")) {
        Node *subject = set->target;
        TRY(parse_name(parser, NODE_ATTRIBUTE, &set->target));
        set->target->subject = subject;
    }
    return parser_takes(parser, "=") ? parse_tuple(parser, true, &set->subject)
                                     : parse_capture(parser, false, "endset", &set->subject);
}

static Status parse_filter_block(Parser *parser, bool in_loop, Node **node) {
    (void)in_loop;
    *node = parser_node(parser, NODE_OUTPUT);
    return parse_capture(parser, true, "endfilter", &(*node)->subject);
}

static Status parse_macro(Parser *parser, bool in_loop, Node **node) {
    (void)in_loop;
    Node *macro = *node = parser_node(parser, NODE_MACRO);
    macro->body = parser_node(parser, NODE_SCOPE);
    TRY(parse_variable(parser, &macro->target));
    TRY(parser_expect(parser, "("));
    bool has_defaults = false;
    for (Node **tail = &macro->body->items; !parser_takes(parser, ")"); tail = &(*tail)->next) {
        TRY(tail == &macro->body->items ? OK : parser_expect(parser, ","));
        TRY(parse_variable(parser, tail));
        has_defaults |= parser_sees(parser, "=");
        if (has_defaults) {
            TRY(parser_expect(parser, "="));
            TRY(parse_expression(parser, &(*tail)->subject));
        }
    }
    TRY(parse_body(parser, false, &macro->body->body));
    return parser_expect(parser, "endmacro");
}

static Status parse_with(Parser *parser, bool in_loop, Node **node) {
    Node *with = *node = parser_node(parser, NODE_WITH);
    with->body = parser_node(parser, NODE_SCOPE);
    for (Node **target = &with->body->items, **value = &with->items;
         parser->at->kind != LEXEME_BLOCK_END; target = &(*target)->next, value = &(*value)->next) {
        TRY(with->items ? parser_expect(parser, ",") : OK);
        TRY(parse_target(parser, target));
        TRY(parser_expect(parser, "="));
        TRY(parse_expression(parser, value));
    }
    TRY(parse_body(parser, in_loop, &with->body->body));
    return parser_expect(parser, "endwith");
}

/* transformers' own tag. It changes no text, and masks do not need it. */
static Status parse_generation(Parser *parser, bool in_loop, Node **node) {
    (void)in_loop;
    *node = parser_node(parser, NODE_WITH);
    (*node)->body = parser_node(parser, NODE_SCOPE);
    TRY(parse_body(parser, false, &(*node)->body->body));
    return parser_expect(parser, "endgeneration");
}

static Status parse_block(Parser *parser, bool in_loop, Node **node) {
    static const struct {
        const char *tag;
        Statement *parse;
    } statements[] = {{"if", parse_if},
                      {"for", parse_for},
                      {"set", parse_set},
                      {"macro", parse_macro},
                      {"with", parse_with},
                      {"filter", parse_filter_block},
                      {"generation", parse_generation}};
    for (int i = 0; i < COUNT_OF(statements); i++)
        if (parser_takes(parser, statements[i].tag))
            return statements[i].parse(parser, in_loop, node);
    if (parser->at->kind != LEXEME_NAME)
        return parser_refuse(parser, "the name of a tag");
    bool breaks = parser_sees(parser, "break");
    if (!breaks && !parser_sees(parser, "continue"))
        return fail(ERROR_INPUT, "the tag %.40s is not supported", parser->at->text);
    if (!in_loop)
        return fail(ERROR_INPUT, "%s is not supported outside a loop's own body", parser->at->text);
    *node = parser_node(parser, breaks ? NODE_BREAK : NODE_CONTINUE);
    parser->at++;
    return OK;
}

static bool sees_closing_tag(const Parser *parser) {
    return parser_sees(parser, "else") || parser_sees(parser, "elif") ||
           (parser->at->kind == LEXEME_NAME && strncmp(parser->at->text, "end", 3) == 0);
}

static Status parse_statements(Parser *parser, bool in_loop, Node **first) {
    for (Node **tail = first; parser->at->kind != LEXEME_END; tail = &(*tail)->next) {
        const Lexeme *begin = parser->at++;
        if (begin->kind == LEXEME_BLOCK_BEGIN) {
            if (sees_closing_tag(parser))
                return OK;
            TRY(parse_block(parser, in_loop, tail));
            TRY(expect_kind(parser, LEXEME_BLOCK_END, "%}"));
            continue;
        }
        *tail = parser_node(parser, NODE_OUTPUT);
        if (begin->kind == LEXEME_DATA) {
            (*tail)->subject = parser_node(parser, NODE_LITERAL);
            (*tail)->subject->value = begin->value;
        } else {
            TRY(parse_tuple(parser, true, &(*tail)->subject));
            TRY(expect_kind(parser, LEXEME_OUTPUT_END, "}}"));
        }
    }
    return OK;
}

Status parser_run(Heap *heap, const char *source, int64_t bytes, Node **root) {
    Status status;
    Lexeme *lexemes;
    TRY_OR_DONE(lexer_run(heap, source, bytes, &lexemes));
    Parser parser = {.heap = heap, .at = lexemes};
    *root = parser_node(&parser, NODE_SCOPE);
    status = parse_statements(&parser, false, &(*root)->body);
    if (status == OK && parser.at->kind != LEXEME_END)
        status = fail(ERROR_INPUT, "%.40s closes nothing", parser.at->text);
    status = error_context(status, "line %d", parser.at->line);
done:
    free(lexemes);
    return status;
}
