#include "base/unicode.h"

#include <unicode/ucnv.h>
#include <utf8proc.h>

#include "base/numbers.h"

/* ICU knows others, such as UTF-7's "+/v8", with which plain text may begin. */
ByteOrderMark unicode_byte_order_mark(const char *text, int64_t bytes) {
    ByteOrderMark mark = {0};
    mark.encoding = ucnv_detectUnicodeSignature(text, (int32_t)min64(bytes, 4), &mark.bytes,
                                                &(UErrorCode){U_ZERO_ERROR});
    return mark.encoding && strstr("UTF-8 UTF-16LE UTF-16BE UTF-32LE UTF-32BE", mark.encoding)
               ? mark
               : (ByteOrderMark){UTF8, 0};
}

Character character_of(int32_t code) {
    Character character = {0};
    character.bytes = (int)utf8proc_encode_char(code, (utf8proc_uint8_t *)character.text);
    return character;
}

int utf8_measure(const char *text, int64_t bytes, bool *complete) {
    unsigned char lead = (unsigned char)text[0];
    *complete = lead < 0x80;
    if (lead < 0xC2 || lead > 0xF4)
        return *complete;
    /* The second byte's range rules out long forms, surrogates and what is past U+10FFFF. */
    int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    int length = 2 + (lead >= 0xE0) + (lead >= 0xF0), found = 1;
    for (; found < length && found < bytes; found++, low = 0x80, high = 0xBF)
        if ((unsigned char)text[found] < low || (unsigned char)text[found] > high)
            break;
    *complete = found == length;
    return found;
}

int64_t utf8_valid_bytes(const char *text, int64_t bytes) {
    int64_t at = 0;
    while ((at = ascii_end(text, at, bytes)) < bytes) {
        bool complete;
        int length = utf8_measure(text + at, bytes - at, &complete);
        if (!complete)
            break;
        at += length;
    }
    return at;
}

static bool is_stripped(int32_t code) {
    return unicode_is_white_space(code) || (code >= 0x1C && code <= 0x1F);
}

const char *utf8_trim(const char *text, int64_t *bytes) {
    int64_t start = 0, end = *bytes;
    for (int64_t at = 0; start < end && is_stripped(utf8_next(text, &at));)
        start = at;
    for (int64_t at = end; start < end && is_stripped(utf8_previous(text, &at));)
        end = at;
    *bytes = end - start;
    return text + start;
}

bool unicode_is_white_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}
