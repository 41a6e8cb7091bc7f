#include "data/tokenizer/text/normal_forms.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/unicode.h"
#include "data/tokenizer/text/versions.h"

enum { FIRST_COMPOSED = 0xC0, FIRST_SYLLABLE = 0xAC00, LAST_SYLLABLE = 0xD7A3 };
enum { FIRST_MARK = 0x300, MAX_DECOMPOSED = 4, CLASSES = 256 };
static const utf8proc_option_t OPTIONS = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

/* Only marks and Hangul's vowels and trailing consonants act on what comes before them. */
static bool attaches(int32_t code) {
    if (code < FIRST_MARK)
        return false;
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
           (code >= 0x1160 && code <= 0x11FF);
}

/* By a canonical decomposition of its own, or by acting on its neighbour. */
static bool may_change(NormalForm form, int32_t code) {
    if (code < (form == FORM_NFC ? FIRST_MARK : FIRST_COMPOSED))
        return false;
    if (form == FORM_NFD && code >= FIRST_SYLLABLE && code <= LAST_SYLLABLE)
        return true;
    const utf8proc_property_t *property = utf8proc_get_property(code);
    return attaches(code) || (property->decomp_seqindex != UINT16_MAX && !property->decomp_type);
}

static int class_of(int32_t code) {
    return utf8proc_get_property(code)->combining_class;
}

/* A counting sort: utf8proc's own takes quadratic time on a long run of marks. */
static void sort_marks(int32_t *marks, int64_t count) {
    int64_t starts[CLASSES + 1] = {0};
    int32_t *sorted = NEW(int32_t, count);
    for (int64_t i = 0; i < count; i++)
        starts[class_of(marks[i]) + 1]++;
    for (int i = 1; i < CLASSES; i++)
        starts[i] += starts[i - 1];
    for (int64_t i = 0; i < count; i++)
        sorted[starts[class_of(marks[i])]++] = marks[i];
    memcpy(marks, sorted, (size_t)count * sizeof *marks);
    free(sorted);
}

/* Empties `codes`, which are decomposed, into `result`. */
static void flush(NormalForm form, Ids *codes, Text *result) {
    if (codes->count == 0)
        return;
    for (int64_t first = 0, end = 0; first < codes->count; first = ++end) {
        bool in_order = true;
        for (int last = 0; end < codes->count && class_of(codes->items[end]) > 0; end++) {
            in_order &= class_of(codes->items[end]) >= last;
            last = class_of(codes->items[end]);
        }
        if (!in_order)
            sort_marks(codes->items + first, end - first);
    }
    int64_t count = form == FORM_NFC ? utf8proc_normalize_utf32(codes->items, codes->count, OPTIONS)
                                     : codes->count;
    for (int64_t i = 0; i < count; i++) {
        Character character = character_of(codes->items[i]);
        text_add(result, character.text, character.bytes);
    }
    codes->count = 0;
}

/* Normalises the character at `at` with all that attach to it, and gives their end. */
static int64_t normalize_cluster(NormalForm form, const char *text, int64_t bytes, int64_t at,
                                 Ids *codes, Text *result) {
    for (int64_t start = at, next = at; at < bytes; at = next) {
        int32_t code = utf8_next(text, &next);
        if (at > start && !attaches(code))
            break;
        if (versions_is_inert(code)) {
            flush(form, codes, result);
            text_add(result, text + at, next - at);
        } else {
            int32_t *place = ids_reserve(codes, MAX_DECOMPOSED);
            codes->count += utf8proc_decompose_char(code, place, MAX_DECOMPOSED, OPTIONS, NULL);
        }
    }
    flush(form, codes, result);
    return at;
}

void normal_form_add(NormalForm form, const char *text, int64_t bytes, Text *result) {
    Ids codes = {0};
    int64_t copied = 0;
    for (int64_t at = 0; (at = ascii_end(text, at, bytes)) < bytes;) {
        int64_t start = at;
        int32_t code = utf8_next(text, &at);
        if (!may_change(form, code))
            continue;
        if (start > copied && attaches(code))
            utf8_previous(text, &start);
        text_add(result, text + copied, start - copied);
        copied = at = normalize_cluster(form, text, bytes, start, &codes, result);
    }
    text_add(result, text + copied, bytes - copied);
    free(codes.items);
}

int64_t normal_form_settled(const char *text, int64_t bytes) {
    while (bytes > 0 && attaches(utf8_previous(text, &bytes))) {
    }
    return bytes;
}
