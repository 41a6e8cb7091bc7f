#include "data/tokenizer/text/bert_text.h"

#include "base/numbers.h"
#include "base/unicode.h"
#include "data/tokenizer/text/versions.h"

enum { FIRST_NOT_ASCII = 0x80, REPLACEMENT_CHARACTER = 0xFFFD };
/* The one capital whose lower case is two characters: an i and a dot above. */
enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };

static bool is_dropped(int32_t code) {
    if (code == '\t' || code == '\n' || code == '\r')
        return false;
    utf8proc_category_t category = versions_bert_category(code);
    return code == REPLACEMENT_CHARACTER || category == UTF8PROC_CATEGORY_CC ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_CO;
}

/* The library's sixth block starts at U+2B920, though Unicode's starts at U+2B820. */
static bool is_ideograph(int32_t code) {
    static const int32_t blocks[][2] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},
                                        {0x20000, 0x2A6DF}, {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF},
                                        {0x2F800, 0x2FA1F}};
    for (int i = 0; i < COUNT_OF(blocks) && code >= blocks[i][0]; i++)
        if (code <= blocks[i][1])
            return true;
    return false;
}

static void add(Text *result, int32_t code) {
    Character character = character_of(code);
    text_add(result, character.text, character.bytes);
}

static void map(CharacterRules rules, int32_t code, Text *result) {
    if (rules.cleans && is_dropped(code))
        return;
    if (rules.drops_marks && versions_bert_category(code) == UTF8PROC_CATEGORY_MN)
        return;
    if (rules.cleans && unicode_is_white_space(code)) {
        add(result, ' ');
    } else if (rules.spaces_ideographs && is_ideograph(code)) {
        add(result, ' ');
        add(result, code);
        add(result, ' ');
    } else if (rules.lowers && code == DOTTED_CAPITAL_I) {
        add(result, 'i');
        add(result, DOT_ABOVE);
    } else {
        add(result, rules.lowers ? versions_lower(code) : code);
    }
}

static bool is_printable_ascii(char byte) {
    return byte >= ' ' && byte <= '~';
}

void bert_text_map(CharacterRules rules, const char *text, int64_t bytes, Text *result) {
    for (int64_t at = 0; at < bytes;) {
        int64_t start = at, place = result->bytes;
        while (at < bytes && is_printable_ascii(text[at]))
            at++;
        text_add(result, text + start, at - start);
        for (; rules.lowers && place < result->bytes; place++)
            if (result->data[place] >= 'A' && result->data[place] <= 'Z')
                result->data[place] += 'a' - 'A';
        if (at < bytes)
            map(rules, utf8_next(text, &at), result);
    }
}

bool bert_text_is_punctuation(int32_t code) {
    if (code < FIRST_NOT_ASCII)
        return (code >= '!' && code <= '/') || (code >= ':' && code <= '@') ||
               (code >= '[' && code <= '`') || (code >= '{' && code <= '~');
    utf8proc_category_t category = versions_bert_category(code);
    return category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO;
}
