#include "base/escape.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

#include "base/unicode.h"

typedef struct {
    char text[ESCAPE_GROWTH + 1];
} Shown;

/* Unicode's Bidi_Control, and the byte-order mark. */
static bool is_invisible_control(int32_t code) {
    return code == 0x061C || code == 0x200E || code == 0x200F ||
           (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069) ||
           code == 0xFEFF;
}

static bool is_unsafe(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_ZL ||
           category == UTF8PROC_CATEGORY_ZP || is_invisible_control(code);
}

/* The character or the stray byte at `*at`, which moves past it. Says whether it was spelt out. */
static bool show_next(const char *text, int64_t bytes, int64_t *at, Shown *shown) {
    bool complete;
    const char *start = text + *at;
    int length = utf8_measure(start, bytes - *at, &complete);
    int32_t code = complete ? utf8_next(text, at) : (unsigned char)text[(*at)++];
    bool is_spelt = !complete || is_unsafe(code);
    if (!is_spelt)
        snprintf(shown->text, sizeof shown->text, "%.*s", length, start);
    else if (code == '\n' || code == '\r' || code == '\t')
        snprintf(shown->text, sizeof shown->text, "\\%c",
                 code == '\n'   ? 'n'
                 : code == '\r' ? 'r'
                                : 't');
    else
        snprintf(shown->text, sizeof shown->text, complete && code >= ' ' ? "\\u%04x" : "\\x%02x",
                 (uint16_t)code);
    return is_spelt;
}

void escape_text(const char *text, char *shown, int64_t room) {
    Shown next;
    *shown = '\0';
    for (int64_t at = 0, bytes = (int64_t)strlen(text), used = 0; at < bytes;) {
        show_next(text, bytes, &at, &next);
        if (used + (int64_t)strlen(next.text) >= room)
            return;
        used = stpcpy(shown + used, next.text) - shown;
    }
}

bool escape_is_needed(const char *text) {
    for (int64_t at = 0, bytes = (int64_t)strlen(text); at < bytes;)
        if (show_next(text, bytes, &at, &(Shown){0}))
            return true;
    return false;
}

void print_line(const char *format, ...) {
    char text[PATH_MAX + ERROR_MESSAGE_BYTES], shown[ESCAPE_GROWTH * sizeof text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    escape_text(text, shown, sizeof shown);
    puts(shown);
}

void print_block(const char *text, int64_t bytes) {
    Shown next;
    for (int64_t at = 0; at < bytes;)
        if ((text[at] >= ' ' && text[at] <= '~') || text[at] == '\n' || text[at] == '\t') {
            putchar(text[at++]);
        } else {
            show_next(text, bytes, &at, &next);
            fputs(next.text, stdout);
        }
}
