/* The parser's state, and Jinja's grammar of expressions. */
#pragma once

#include "data/chat/jinja/syntax/lexer.h"
#include "data/chat/jinja/syntax/tree.h"

/* Of blocks and brackets within each other, and of an expression's tree. */
enum { PARSER_MAX_DEPTH = 100 };

typedef struct {
    Heap *heap;
    const Lexeme *at; /* it never passes LEXEME_END */
    int depth;
} Parser;

Node *parser_node(Parser *parser, NodeKind kind);
/* Whether the next is this name or sign. The second passes it if so. */
bool parser_sees(const Parser *parser, const char *text);
bool parser_takes(Parser *parser, const char *text);
Status parser_expect(Parser *parser, const char *text);
/* Says that `wanted` should have come next. */
void parser_complain(const Parser *parser, const char *wanted);
#define parser_refuse(parser, wanted) (parser_complain((parser), (wanted)), ERROR_INPUT)
/* Decrease `depth` afterwards. */
Status parser_descend(Parser *parser);

/* Gives a node of `kind` whose value is the next name. */
Status parse_name(Parser *parser, NodeKind kind, Node **node);
Status parse_expression(Parser *parser, Node **node);
/* Expressions between commas are a tuple. Without `conditionals` they stop at an `if`. */
Status parse_tuple(Parser *parser, bool conditionals, Node **node);
/* One filter after its bar. `*node` is its subject, or NULL, and becomes the filter. */
Status parse_filter(Parser *parser, Node **node);
