/* tokenizer_driver TOKENIZER... < {"texts": [...], "ids": [[...], ...]}
 *
 * Prints a line of JSON for each tokenizer: its "error", or "decoded" and "encoded". The texts are
 * encoded three times at once, on threads: whole, in small parts, and a character at a time. */
#include <pthread.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "base/random.h"
#include "base/unicode.h"
#include "checkpoint/hf/hub.h"
#include "data/tokenizer/decoder.h"
#include "data/tokenizer/encoder.h"
#include "data/tokenizer/special.h"

typedef struct {
    int64_t most_bytes; /* in a part, but for the rest of its last character */
    const Tokenizer *tokenizer;
    const json_t *texts;
    json_t *results; /* a list of ids, or a message, for each */
    pthread_t thread;
} Worker;

static Status encode_in_parts(TextEncoder *encoder, const json_t *string, int64_t most, Ids *ids) {
    const char *text = json_string_value(string);
    int64_t bytes = (int64_t)json_string_length(string), at = 0;
    do {
        int64_t end = min64(bytes, at + 1 + (int64_t)(random_bits(0, (uint64_t)at) % most));
        while (end < bytes && utf8_continues(text[end]))
            end++;
        TRY(text_encode(encoder, text + at, end - at, end == bytes, ids));
        at = end;
    } while (at < bytes);
    return OK;
}

static void *encode_all(void *argument) {
    Worker *worker = argument;
    const Template *template = tokenizer_template(worker->tokenizer);
    TextEncoder *encoder = text_encoder_create(worker->tokenizer);
    for (size_t i = 0; i < json_array_size(worker->texts); i++) {
        Ids ids = {0};
        ids_extend(&ids, &template->before);
        Status status =
            encode_in_parts(encoder, json_array_get(worker->texts, i), worker->most_bytes, &ids);
        ids_extend(&ids, &template->after);
        json_t *result = status == OK ? json_array() : json_text(error_message());
        for (int64_t j = 0; status == OK && j < ids.count; j++)
            json_array_append_new(result, json_integer(ids.items[j]));
        json_array_append_new(worker->results, result);
        free(ids.items);
    }
    text_encoder_destroy(encoder);
    return NULL;
}

static json_t *encode(const Tokenizer *tokenizer, const json_t *texts) {
    Worker workers[] = {{.most_bytes = INT64_MAX / 2}, {.most_bytes = 40}, {.most_bytes = 1}};
    json_t *all = json_array();
    for (Worker *worker = workers; worker < workers + COUNT_OF(workers); worker++) {
        worker->tokenizer = tokenizer;
        worker->texts = texts;
        json_array_append_new(all, worker->results = json_array());
        if (pthread_create(&worker->thread, NULL, encode_all, worker) != 0)
            abort();
    }
    for (int i = 0; i < COUNT_OF(workers); i++)
        pthread_join(workers[i].thread, NULL);
    return all;
}

/* Gives what each id added, and then what the end did; null for any that is not valid UTF-8. */
static json_t *decode(const Tokenizer *tokenizer, const json_t *ids) {
    json_t *parts = json_array();
    TextDecoder decoder = {.tokenizer = tokenizer};
    for (size_t i = 0; i <= json_array_size(ids); i++) {
        Text text = {0};
        if (i < json_array_size(ids))
            text_decode(&decoder, (int32_t)json_integer_value(json_array_get(ids, i)), &text);
        else
            text_decode_end(&decoder, &text);
        json_t *part = json_stringn(text.data ? text.data : "", (size_t)text.bytes);
        json_array_append_new(parts, part ? part : json_null());
        free(text.data);
    }
    return parts;
}

static json_t *try_tokenizer(const char *name, const json_t *request) {
    TokenizerFiles files = {0};
    Tokenizer *tokenizer = NULL;
    json_t *result;
    int32_t end;
    if (tokenizer_find(name, &files, &tokenizer) == OK &&
        tokenizer_check_settings(tokenizer) == OK &&
        special_end_of_text(tokenizer, &files, &end) == OK &&
        special_complete_files(tokenizer, end, &files) == OK) {
        const json_t *lists = json_object_get(request, "ids");
        json_t *decoded = json_array();
        for (size_t i = 0; i < json_array_size(lists); i++)
            json_array_append_new(decoded, decode(tokenizer, json_array_get(lists, i)));
        result = json_pack("{s:o, s:o}", "decoded", decoded, "encoded",
                           encode(tokenizer, json_object_get(request, "texts")));
    } else {
        result = json_pack("{s:o}", "error", json_text(error_message()));
    }
    tokenizer_close(tokenizer);
    tokenizer_files_free(&files);
    return result;
}

int main(int count, char **arguments) {
    json_t *request = json_loadf(stdin, JSON_ALLOW_NUL, NULL);
    if (!request)
        return 2;
    for (int i = 1; i < count; i++) {
        json_t *result = try_tokenizer(arguments[i], request);
        json_dumpf(result, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        json_decref(result);
    }
    json_decref(request);
    return 0;
}
