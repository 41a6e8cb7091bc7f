/* A template's text as tokens, with trim_blocks and lstrip_blocks on, and comments left out. */
#pragma once

#include "data/chat/jinja/values/object.h"

typedef enum {
    LEXEME_END,  /* of the template */
    LEXEME_DATA, /* text outside the tags */
    LEXEME_OUTPUT_BEGIN,
    LEXEME_OUTPUT_END,
    LEXEME_BLOCK_BEGIN,
    LEXEME_BLOCK_END,
    LEXEME_NAME,
    LEXEME_SIGN,
    LEXEME_LITERAL,
} LexemeKind;

typedef struct {
    LexemeKind kind;
    int line;
    const char *text; /* as it is written */
    Object value;     /* of data or a literal */
} Lexeme;

/* The last is LEXEME_END. What they point to is on the heap; free the array even if this fails. */
Status lexer_run(Heap *heap, const char *source, int64_t bytes, Lexeme **lexemes);
