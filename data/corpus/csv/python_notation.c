#include "data/corpus/csv/python_notation.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    const char *at, *end;
    Text *json;
} Speller;

static void add(Speller *speller, const char *text) {
    text_add(speller->json, text, (int64_t)strlen(text));
}

static bool take(Speller *speller, const char *word) {
    size_t bytes = strlen(word);
    bool found = (size_t)(speller->end - speller->at) >= bytes && !memcmp(speller->at, word, bytes);
    speller->at += found ? bytes : 0;
    return found;
}

static bool respell(Speller *speller, const char *word, const char *spelling) {
    bool found = take(speller, word);
    add(speller, found ? spelling : "");
    return found;
}

/* JSON has a character beyond 16 bits as a pair of surrogates. */
static bool respell_wide_escape(Speller *speller) {
    char digits[9] = "", pair[32];
    if (speller->end - speller->at < 10 || memcmp(speller->at, "\\U", 2) != 0)
        return false;
    memcpy(digits, speller->at + 2, 8);
    long above = strtol(digits, NULL, 16) - 0x10000;
    if (strspn(digits, "0123456789abcdefABCDEF") != 8 || above < 0 || above >= 1 << 20)
        return false;
    snprintf(pair, sizeof pair, "\\u%04lx\\u%04lx", 0xD800 + (above >> 10), 0xDC00 + above % 1024);
    add(speller, pair);
    speller->at += 10;
    return true;
}

static void respell_string(Speller *speller) {
    const char quote[] = {*speller->at++, '\0'};
    add(speller, "\"");
    while (speller->at < speller->end && !respell(speller, quote, "\""))
        if (!respell(speller, "\\\\", "\\\\") && !respell(speller, "\\'", "'") &&
            !respell(speller, "\\\"", "\\\"") && !respell(speller, "\"", "\\\"") &&
            !respell(speller, "\\x", "\\u00") && !respell_wide_escape(speller))
            text_add(speller->json, speller->at++, 1);
}

/* NumPy parts the dicts of a list by space alone, and wraps an inner list in array(...). */
void python_notation_to_json(Cell cell, Text *json) {
    Speller speller = {cell.text, cell.text + cell.bytes, json};
    add(&speller, "");
    while (speller.at < speller.end) {
        char last = json->bytes > 0 ? json->data[json->bytes - 1] : '\0';
        if (isspace((unsigned char)*speller.at) && !isdigit((unsigned char)last)) {
            speller.at++;
        } else if (*speller.at == '\'' || *speller.at == '"') {
            respell_string(&speller);
        } else if (last == ',' && take(&speller, "dtype=object)")) {
            json->bytes--;
        } else if (!(last == '}' && respell(&speller, "{", ",{")) &&
                   !respell(&speller, "array([", "[") && !respell(&speller, "None", "null") &&
                   !respell(&speller, "True", "true") && !respell(&speller, "False", "false")) {
            text_add(json, speller.at++, 1);
        }
    }
}
