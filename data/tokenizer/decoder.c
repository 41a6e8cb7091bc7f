#include "data/tokenizer/decoder.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "data/tokenizer/parts.h"
#include "data/tokenizer/text/alphabet.h"
#include "data/tokenizer/text/replace.h"

#define REPLACEMENT "\xEF\xBF\xBD"

static bool begins_with(const char *text, int64_t bytes, const Character *character) {
    return character->bytes > 0 && bytes >= character->bytes &&
           memcmp(text, character->text, (size_t)character->bytes) == 0;
}

static void emit(TextDecoder *decoder, const char *part, int64_t bytes, Text *text) {
    const Decoding *decoding = &decoder->tokenizer->decoding;
    while (!decoder->begun && decoder->stripped < decoding->strip_count &&
           begins_with(part, bytes, &decoding->strip)) {
        part += decoding->strip.bytes;
        bytes -= decoding->strip.bytes;
        decoder->stripped++;
    }
    decoder->begun |= bytes > 0;
    text_add(text, part, bytes);
}

/* ByteLevel: each start of a character that goes wrong becomes one U+FFFD. */
static void release_characters(TextDecoder *decoder, bool last, Text *text) {
    Text *held = &decoder->held;
    int64_t at = 0;
    while (at < held->bytes) {
        bool complete;
        int bytes = utf8_measure(held->data + at, held->bytes - at, &complete);
        if (!complete && !last && at + bytes == held->bytes)
            break;
        emit(decoder, complete ? held->data + at : REPLACEMENT, complete ? bytes : 3, text);
        at += bytes > 0 ? bytes : 1;
    }
    text_drop(held, at);
}

/* ByteFallback: a run of byte tokens is valid as a whole, or each becomes U+FFFD. */
static void release_run(TextDecoder *decoder, Text *text) {
    Text *held = &decoder->held;
    if (utf8_is_valid(held->data, held->bytes))
        emit(decoder, held->data, held->bytes, text);
    else
        for (int64_t i = 0; i < held->bytes; i++)
            emit(decoder, REPLACEMENT, 3, text);
    held->bytes = 0;
}

/* A token with any character outside the alphabet stands for itself. */
static void hold_bytes(const char *token, int64_t bytes, Text *held) {
    int64_t before = held->bytes;
    for (int64_t at = 0; at < bytes;) {
        int byte = alphabet_byte(utf8_next(token, &at));
        if (byte < 0) {
            held->bytes = before;
            text_add(held, token, bytes);
            return;
        }
        text_add(held, &(char){(char)byte}, 1);
    }
}

static bool is_byte_token(const char *token, int64_t bytes) {
    return bytes == 6 && strncmp(token, "<0x", 3) == 0 && isxdigit((unsigned char)token[3]) &&
           isxdigit((unsigned char)token[4]) && token[5] == '>';
}

static void emit_replaced(TextDecoder *decoder, const char *token, int64_t bytes, Text *text) {
    const Decoding *decoding = &decoder->tokenizer->decoding;
    for (int64_t at = 0, next = 0; at < bytes; at = next) {
        utf8_next(token, &next);
        if (!begins_with(token + at, next - at, &decoding->from))
            emit(decoder, token + at, next - at, text);
        else if (!decoding->drops_in_first || decoder->tokens > 0)
            emit(decoder, decoding->to.text, decoding->to.bytes, text);
    }
}

/* The library makes these replacements in turn, within each token and its space. */
static void clean_up(Text *piece) {
    static const char *const pairs[][2] = {{" .", "."},     {" ?", "?"},           {" !", "!"},
                                           {" ,", ","},     {" ' ", "'"},          {" n't", "n't"},
                                           {" 'm", "'m"},   {" do not", " don't"}, {" 's", "'s"},
                                           {" 've", "'ve"}, {" 're", "'re"}};
    for (int i = 0; i < COUNT_OF(pairs); i++) {
        Text cleaned = {0};
        text_add_replaced(&cleaned, piece->data, piece->bytes, pairs[i][0],
                          (int64_t)strlen(pairs[i][0]), pairs[i][1], (int64_t)strlen(pairs[i][1]));
        free(piece->data);
        *piece = cleaned;
    }
}

static void emit_wordpiece(TextDecoder *decoder, const char *token, int64_t bytes, Text *text) {
    const Decoding *decoding = &decoder->tokenizer->decoding;
    int64_t prefix = (int64_t)strlen(decoding->joining);
    bool joins = decoder->tokens > 0 && strncmp(token, decoding->joining, (size_t)prefix) == 0;
    Text piece = {0};
    text_add(&piece, " ", decoder->tokens > 0 && !joins);
    text_add(&piece, token + joins * prefix, bytes - joins * prefix);
    if (decoding->cleans_up)
        clean_up(&piece);
    emit(decoder, piece.data, piece.bytes, text);
    free(piece.data);
}

void text_decode(TextDecoder *decoder, int32_t id, Text *text) {
    const Decoding *decoding = &decoder->tokenizer->decoding;
    const char *token = tokenizer_token(decoder->tokenizer, id);
    if (!token)
        return;
    const json_t *normalized = json_object_get(decoder->tokenizer->normalized, token);
    int64_t bytes = (int64_t)json_string_length(normalized);
    char *own = normalized ? NULL : json_python_bytes(token, &bytes);
    token = normalized ? json_string_value(normalized) : own;
    if (decoding->byte_level) {
        hold_bytes(token, bytes, &decoder->held);
        release_characters(decoder, false, text);
    } else if (decoding->joining[0]) {
        emit_wordpiece(decoder, token, bytes, text);
    } else if (decoding->byte_fallback && is_byte_token(token, bytes)) {
        text_add(&decoder->held, &(char){(char)strtol(token + 3, NULL, 16)}, 1);
    } else {
        release_run(decoder, text);
        if (decoding->joins_with_spaces && decoder->tokens > 0)
            emit(decoder, " ", 1, text);
        emit_replaced(decoder, token, bytes, text);
    }
    free(own);
    decoder->tokens++;
}

void text_decode_end(TextDecoder *decoder, Text *text) {
    if (decoder->tokenizer->decoding.byte_level)
        release_characters(decoder, true, text);
    else
        release_run(decoder, text);
    free(decoder->held.data);
    *decoder = (TextDecoder){.tokenizer = decoder->tokenizer};
}
