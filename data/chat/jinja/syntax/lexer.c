#include "data/chat/jinja/syntax/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "base/unicode.h"
#include "data/chat/jinja/values/strings.h"

typedef struct {
    Heap *heap;
    const char *text; /* with a NUL after it */
    int64_t bytes, at;
    int64_t counted; /* how far `line` has got */
    int line;
    Lexeme *lexemes;
    int64_t count;
} Lexer;

static int line_now(Lexer *lexer) {
    for (; lexer->counted < lexer->at; lexer->counted++)
        lexer->line += lexer->text[lexer->counted] == '\n';
    return lexer->line;
}

/* Takes the text up to `end`. */
static void emit(Lexer *lexer, LexemeKind kind, int64_t end, Object value) {
    const char *text = kind == LEXEME_DATA
                           ? "text"
                           : heap_copy(lexer->heap, lexer->text + lexer->at, end - lexer->at);
    Lexeme lexeme = {kind, line_now(lexer), text, value};
    APPEND(lexer->lexemes, lexer->count) = lexeme;
    lexer->at = end;
}

static bool has_at(const Lexer *lexer, int64_t at, const char *part) {
    return strncmp(lexer->text + at, part, strlen(part)) == 0;
}

static int64_t after_spaces(const Lexer *lexer, int64_t at) {
    for (int64_t next = at; string_is_space(utf8_next(lexer->text, &next));)
        at = next;
    return at;
}

/* Where the text goes on if `close` ends a tag at `at`; else 0. A minus takes the white space after
 * the tag. Without a plus, a block or a comment takes a newline. */
static int64_t after_close(const Lexer *lexer, int64_t at, const char *close) {
    bool trims = *close != '}';
    char sign = lexer->text[at];
    if (sign == '-' && has_at(lexer, at + 1, close))
        return after_spaces(lexer, at + 3);
    if (sign == '+' && trims && has_at(lexer, at + 1, close))
        return at + 3;
    return has_at(lexer, at, close) ? at + 2 + (trims && lexer->text[at + 2] == '\n') : 0;
}

/* Emits the text before the tag at `tag`, and moves to the tag. A minus takes the white space
 * before it. Without a plus, a block or a comment takes its indentation. */
static void emit_data(Lexer *lexer, int64_t tag) {
    const char *text = lexer->text;
    bool at_end = tag == lexer->bytes, takes_all = !at_end && text[tag + 2] == '-';
    int64_t end = tag;
    if (takes_all || (!at_end && text[tag + 1] != '{' && text[tag + 2] != '+'))
        for (int64_t at = end; end > lexer->at && (takes_all || text[end - 1] != '\n') &&
                               string_is_space(utf8_previous(text, &at));)
            end = at;
    if (!takes_all && end > 0 && text[end - 1] != '\n')
        end = tag;
    if (end > lexer->at)
        emit(lexer, LEXEME_DATA, end,
             object_string(lexer->heap, text + lexer->at, end - lexer->at, ORIGIN_TEMPLATE));
    lexer->at = tag;
}

static int64_t after_open(const Lexer *lexer, int64_t tag) {
    return tag + 2 + (lexer->text[tag + 2] == '-' || lexer->text[tag + 2] == '+');
}

/* Where the text goes on if the tag at `tag` is a block of this one word; else 0. */
static int64_t after_word_block(const Lexer *lexer, int64_t tag, const char *word) {
    if (!has_at(lexer, tag, "{%"))
        return 0;
    int64_t at = after_spaces(lexer, after_open(lexer, tag));
    return has_at(lexer, at, word)
               ? after_close(lexer, after_spaces(lexer, at + (int64_t)strlen(word)), "%}")
               : 0;
}

static Status read_raw(Lexer *lexer, int64_t start) {
    /* The opening tag keeps its newline. */
    lexer->at = start - (has_at(lexer, start - 3, "%}\n") && lexer->text[start - 4] != '-');
    for (int64_t tag = start, end; tag < lexer->bytes; tag++)
        if ((end = after_word_block(lexer, tag, "endraw"))) {
            emit_data(lexer, tag);
            lexer->at = end;
            return OK;
        }
    return fail(ERROR_INPUT, "raw has no endraw");
}

static Status read_comment(Lexer *lexer) {
    for (int64_t at = after_open(lexer, lexer->at), end; at < lexer->bytes; at++)
        if ((end = after_close(lexer, at, "#}"))) {
            lexer->at = end;
            return OK;
        }
    return fail(ERROR_INPUT, "a comment has no end");
}

static int digit_value(char digit) {
    int code = tolower((unsigned char)digit);
    return isdigit(code) ? code - '0' : isxdigit(code) ? code - 'a' + 10 : INT32_MAX;
}

/* Digits, with single underscores between them. */
static int64_t after_digits(const char *text, int64_t at, int base) {
    while (digit_value(text[at]) < base)
        at += text[at + 1] == '_' && digit_value(text[at + 2]) < base ? 2 : 1;
    return at;
}

static int64_t after_fraction(const char *text, int64_t at) {
    if (text[at] == '.' && digit_value(text[at + 1]) < 10)
        at = after_digits(text, at + 1, 10);
    if (text[at] != 'e' && text[at] != 'E')
        return at;
    int64_t exponent = at + 1 + (text[at + 1] == '+' || text[at + 1] == '-');
    return digit_value(text[exponent]) < 10 ? after_digits(text, exponent, 10) : at;
}

static Status read_number(Lexer *lexer) {
    const char *text = lexer->text;
    int64_t start = lexer->at, whole = after_digits(text, start, 10);
    int64_t end = text[start - 1] == '.' ? whole : after_fraction(text, whole);
    bool is_real = end > whole;
    int base = 10;
    if (!is_real && text[start] == '0') {
        int letter = tolower((unsigned char)text[start + 1]);
        int named = letter == 'b' ? 2 : letter == 'o' ? 8 : letter == 'x' ? 16 : 0;
        if (named && digit_value(text[start + 2]) < named) {
            base = named;
            start += 2;
        }
        end = after_digits(text, start, base == 10 ? 1 : base);
    }
    char *digits = heap_take(lexer->heap, end - start + 1), *next = digits;
    for (int64_t at = start; at < end; at++)
        if (text[at] != '_')
            *next++ = text[at];
    *next = '\0';
    errno = 0;
    Object value =
        is_real ? object_real(strtod(digits, NULL)) : object_integer(strtoll(digits, NULL, base));
    if (errno)
        return fail(ERROR_INPUT, "numbers as large or as small as %.40s are not supported", digits);
    emit(lexer, LEXEME_LITERAL, end, value);
    return OK;
}

/* `*at` is after the backslash. The escapes are those of a string in Python's source. */
static Status read_escape(const Lexer *lexer, int64_t *at, Builder *string) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = lexer->text[*at];
    const char *simple = letter ? strchr(letters, letter) : NULL;
    int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (letter == 'N' || (unsigned char)letter >= 0x80)
        return fail(ERROR_INPUT,
                    "a backslash before N, or before what is not ASCII, is not supported");
    int64_t code = simple ? meanings[simple - letters] : '\\';
    if (digit_value(letter) < 8) {
        code = 0;
        for (int i = 0; i < 3 && digit_value(lexer->text[*at]) < 8; i++)
            code = 8 * code + digit_value(lexer->text[(*at)++]);
    } else if (simple || digits || letter == '\n') {
        ++*at;
    }
    for (int i = 0; i < digits; i++) {
        if (digit_value(lexer->text[*at]) >= 16)
            return fail(ERROR_INPUT, "\\%c needs %d hexadecimal digits", letter, digits);
        code = 16 * (i > 0 ? code : 0) + digit_value(lexer->text[(*at)++]);
    }
    if (code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
        return fail(ERROR_INPUT, "the escape of U+%llX is not supported", (long long)code);
    Character character = character_of((int32_t)code);
    builder_add(string, character.text, letter == '\n' ? 0 : character.bytes, ORIGIN_TEMPLATE);
    return OK;
}

static Status read_string(Lexer *lexer) {
    const char *text = lexer->text;
    Builder string = {.heap = lexer->heap};
    int64_t at = lexer->at + 1;
    while (text[at] != text[lexer->at]) {
        if (at == lexer->bytes)
            return fail(ERROR_INPUT, "a string has no end");
        if (text[at++] == '\\')
            TRY(read_escape(lexer, &at, &string));
        else
            builder_add(&string, text + at - 1, 1, ORIGIN_TEMPLATE);
    }
    emit(lexer, LEXEME_LITERAL, at + 1, builder_finish(&string));
    return OK;
}

/* A tag does not end inside brackets. That they match is left to the parser. */
static Status read_in_tag(Lexer *lexer, int64_t *brackets) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    const char *text = lexer->text;
    int64_t end = lexer->at;
    unsigned char first = (unsigned char)text[end];
    if (isdigit(first))
        return read_number(lexer);
    if (first == '"' || first == '\'')
        return read_string(lexer);
    while (isalnum((unsigned char)text[end]) || text[end] == '_')
        end++;
    if (end > lexer->at) {
        emit(lexer, LEXEME_NAME, end, OBJECT_NONE);
        return OK;
    }
    for (int i = 0; i < COUNT_OF(pairs); i++)
        end += has_at(lexer, lexer->at, pairs[i]);
    if (lexer->at == lexer->bytes)
        return fail(ERROR_INPUT, "a tag has no end");
    if (end == lexer->at && (!first || !strchr("+-*/%~<>=.,:|()[]{}", first)))
        return fail(ERROR_INPUT, "the character U+%04X is not supported in a tag",
                    utf8_next(text, &end));
    *brackets += (strchr("([{", first) != NULL) - (strchr(")]}", first) != NULL);
    emit(lexer, LEXEME_SIGN, end + 1, OBJECT_NONE);
    return OK;
}

static Status read_tag(Lexer *lexer) {
    bool is_block = lexer->text[lexer->at + 1] == '%';
    emit(lexer, is_block ? LEXEME_BLOCK_BEGIN : LEXEME_OUTPUT_BEGIN, after_open(lexer, lexer->at),
         OBJECT_NONE);
    for (int64_t brackets = 0;;) {
        lexer->at = after_spaces(lexer, lexer->at);
        int64_t end = brackets > 0 ? 0 : after_close(lexer, lexer->at, is_block ? "%}" : "}}");
        if (end) {
            emit(lexer, is_block ? LEXEME_BLOCK_END : LEXEME_OUTPUT_END, end, OBJECT_NONE);
            return OK;
        }
        TRY(read_in_tag(lexer, &brackets));
    }
}

static Status read_all(Lexer *lexer) {
    const char *text = lexer->text;
    for (int64_t tag = 0;; tag = lexer->at) {
        while (tag < lexer->bytes &&
               !(text[tag] == '{' && text[tag + 1] && strchr("{%#", text[tag + 1])))
            tag++;
        emit_data(lexer, tag);
        if (tag == lexer->bytes)
            return heap_check(lexer->heap);
        int64_t raw = after_word_block(lexer, tag, "raw");
        TRY(raw                    ? read_raw(lexer, raw)
            : text[tag + 1] == '#' ? read_comment(lexer)
                                   : read_tag(lexer));
    }
}

Status lexer_run(Heap *heap, const char *source, int64_t bytes, Lexeme **lexemes) {
    *lexemes = NULL;
    if (!utf8_is_valid(source, bytes))
        return fail(ERROR_INPUT, "it is not valid UTF-8");
    char *text = heap_take(heap, bytes + 1);
    Lexer lexer = {.heap = heap, .text = text, .line = 1};
    for (int64_t i = 0; i < bytes; i++)
        if (source[i] != '\n' || i == 0 || source[i - 1] != '\r')
            text[lexer.bytes++] = source[i] == '\r' ? '\n' : source[i];
    lexer.bytes -= lexer.bytes > 0 && text[lexer.bytes - 1] == '\n';
    text[lexer.bytes] = '\0';
    Status status = read_all(&lexer);
    emit(&lexer, LEXEME_END, lexer.at, OBJECT_NONE);
    *lexemes = lexer.lexemes;
    return error_context(status, "line %d", lexer.line);
}
