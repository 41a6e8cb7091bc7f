#include "data/tokenizer/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "base/path.h"
#include "base/unicode.h"
#include "data/tokenizer/text/json_python.h"
#include "data/tokenizer/text/versions.h"

/* A pattern may take this many steps to find one match: enough to go back over a long run. */
enum { BASE_STEPS = 1 << 20, STEPS_PER_BYTE = 32 };

struct Pattern {
    pcre2_code *code;
    bool compiled; /* to machine code, which not every system allows */
};

struct Matcher {
    const Pattern *pattern;
    pcre2_match_data *data;
    pcre2_match_context *context;
    const PCRE2_SIZE *offsets;
    const char *text;
    int64_t bytes;
    uint32_t options;
    Text copy; /* of a text that needs stand-ins */
};

/* These give the length of the construct at `at`, or 0 if it is not one that both read alike. */
static size_t escape_length(const char *at) {
    unsigned char letter = (unsigned char)at[1];
    if (letter == 'p' || letter == 'P') { /* a general category */
        if (at[2] != '{' || !at[3] || !strchr("LMNPSZC", at[3]))
            return 0;
        return at[4] == '}' ? 5 : islower((unsigned char)at[4]) && at[5] == '}' ? 6 : 0;
    }
    if (letter == 'x') {
        size_t digits = at[2] == '{' ? strspn(at + 3, "0123456789abcdefABCDEF") : 0;
        return digits > 0 && at[3 + digits] == '}' ? digits + 4 : 0;
    }
    return letter && (!isalnum(letter) || strchr("sSdDrntf", letter)) ? 2 : 0;
}

static size_t construct_length(const char *at, bool *in_class) {
    static const char *const groups[] = {"(?:", "(?i:", "(?=", "(?!", "(?>"};
    if (*at == '\\')
        return escape_length(at);
    if (*in_class) {
        *in_class = *at != ']';
        return *at != '[' && !starts_with(at, "&&");
    }
    if (*at == '[') {
        size_t length = at[1] == '^' ? 2 : 1;
        *in_class = true;
        return at[length] == ']' ? 0 : length;
    }
    if (*at == '{') { /* in Oniguruma {,n} repeats, and a + or ? after the brace repeats again */
        size_t length = 1 + strspn(at + 1, "0123456789,");
        bool plain = isdigit((unsigned char)at[1]) && at[length] == '}' && at[length + 1] != '+' &&
                     at[length + 1] != '?';
        return plain ? length + 1 : 0;
    }
    for (int i = 0; i < COUNT_OF(groups); i++)
        if (starts_with(at, groups[i]))
            return strlen(groups[i]);
    return *at != '^' && *at != '$' && !starts_with(at, "(?") && !starts_with(at, "(*");
}

static Status check_syntax(const char *source) {
    bool in_class = false;
    for (size_t length; *source; source += length)
        if ((length = construct_length(source, &in_class)) == 0)
            return fail(ERROR_INPUT, "the pattern's syntax at '%.12s' is not supported", source);
    return OK;
}

static Status pcre2_failure(const char *what, int error) {
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(error, reason, sizeof reason);
    return fail(ERROR_INPUT, "%s: %s", what, (const char *)reason);
}

Status pattern_compile(const char *source, bool literal, Pattern **pattern) {
    if (!literal)
        TRY(check_syntax(source));
    int error;
    PCRE2_SIZE offset;
    int64_t bytes;
    char *text = json_python_bytes(source, &bytes);
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)text, (PCRE2_SIZE)bytes,
                      PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP), &error, &offset, NULL);
    free(text);
    if (!code)
        return pcre2_failure("the pattern is not valid", error);
    uint32_t matches_empty = 0;
    pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty) {
        pcre2_code_free(code);
        return fail(ERROR_INPUT, "a pattern that can match an empty text is not supported");
    }
    *pattern = NEW(Pattern, 1);
    **pattern =
        (Pattern){code, pcre2_jit_compile(code, PCRE2_JIT_COMPLETE | PCRE2_JIT_PARTIAL_HARD) == 0};
    return OK;
}

void pattern_free(Pattern *pattern) {
    if (pattern)
        pcre2_code_free(pattern->code);
    free(pattern);
}

static void *allocate(size_t bytes, void *unused) {
    (void)unused;
    return memory_resize(NULL, (int64_t)bytes, 1);
}

static void release(void *memory, void *unused) {
    (void)unused;
    free(memory);
}

Matcher *matcher_create(const Pattern *pattern) {
    Matcher *matcher = NEW(Matcher, 1);
    pcre2_general_context *memory = pcre2_general_context_create(allocate, release, NULL);
    matcher->pattern = pattern;
    matcher->data = pcre2_match_data_create(1, memory);
    matcher->context = pcre2_match_context_create(memory);
    matcher->offsets = pcre2_get_ovector_pointer(matcher->data);
    pcre2_general_context_free(memory);
    return matcher;
}

void matcher_destroy(Matcher *matcher) {
    if (!matcher)
        return;
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    free(matcher->copy.data);
    free(matcher);
}

void matcher_begin(Matcher *matcher, const char *text, int64_t bytes, bool whole) {
    matcher->copy.bytes = 0;
    for (int64_t at = 0; (at = ascii_end(text, at, bytes)) < bytes;) {
        int64_t start = at;
        int32_t code = utf8_next(text, &at);
        int32_t stand_in = code < FIRST_WITH_STAND_IN ? code : versions_stand_in(code);
        if (stand_in == code)
            continue;
        if (matcher->copy.bytes == 0)
            text_add(&matcher->copy, text, bytes);
        memcpy(matcher->copy.data + start, character_of(stand_in).text, (size_t)(at - start));
    }
    matcher->text = matcher->copy.bytes ? matcher->copy.data : text;
    matcher->bytes = bytes;
    matcher->options = PCRE2_NO_UTF_CHECK | (whole ? 0 : PCRE2_PARTIAL_HARD);
    pcre2_set_match_limit(matcher->context,
                          (uint32_t)min64(BASE_STEPS + STEPS_PER_BYTE * bytes, UINT32_MAX));
}

Status matcher_find(Matcher *matcher, int64_t from, Match *match) {
    const Pattern *pattern = matcher->pattern;
    int result = (pattern->compiled ? pcre2_jit_match : pcre2_match)(
        pattern->code, (PCRE2_SPTR)matcher->text, (size_t)matcher->bytes, (size_t)from,
        matcher->options, matcher->data, matcher->context);
    if (result >= 0)
        *match = (Match){(int64_t)matcher->offsets[0], (int64_t)matcher->offsets[1]};
    else if (result == PCRE2_ERROR_PARTIAL)
        *match = (Match){(int64_t)matcher->offsets[0], (int64_t)matcher->offsets[0]};
    else if (result == PCRE2_ERROR_NOMATCH)
        *match = (Match){matcher->bytes, matcher->bytes};
    else
        return pcre2_failure("the tokenizer's pattern cannot split this text", result);
    return OK;
}
