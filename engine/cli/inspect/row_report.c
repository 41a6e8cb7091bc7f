#include "engine/cli/inspect/row_report.h"

#include <stdlib.h>

#include "base/escape.h"
#include "base/numbers.h"
#include "checkpoint/hf/hub.h"
#include "data/tokenizer/decoder.h"

#define TRAINED_START "⟦"
#define TRAINED_END "⟧"

Status row_report_tokenizer(const char *name, const Dataset *dataset, Tokenizer **tokenizer) {
    Path beside = dataset_tokenizer_folder(dataset);
    if (!name && strcmp(dataset->tokenizer, BYTES_TOKENIZER) == 0)
        name = BYTES_TOKENIZER;
    if (!name && dataset->tokenizer[0] && path_is_folder(beside.text))
        name = beside.text;
    *tokenizer = NULL;
    TokenizerFiles files = {0};
    Status status = name ? tokenizer_find(name, &files, tokenizer) : OK;
    tokenizer_files_free(&files);
    return status;
}

Status row_report_models_tokenizer(const ModelSource *model, Tokenizer **tokenizer) {
    SavedTokenizer saved = {0};
    Status status = source_tokenizer(model, &saved);
    if (status == OK && saved.files.data[FILE_TOKENIZER])
        status = tokenizer_open(&saved.files, tokenizer);
    saved_tokenizer_free(&saved);
    return status;
}

static void add_words(Text *text, const char *words) {
    text_add(text, words, (int64_t)strlen(words));
}

static void add_token(TextDecoder *decoder, int32_t id, Text *text) {
    if (decoder->tokenizer)
        text_decode(decoder, id, text);
    else
        add_words(text, path_format(text->bytes ? " %d" : "%d", id).text);
}

/* A target is the token after its own position if `ahead`, and otherwise the one at it. */
static json_t *document_text(const Tokenizer *tokenizer, Row row, int32_t start, int64_t end,
                             bool ahead) {
    TextDecoder decoder = {.tokenizer = tokenizer};
    Text text = {0};
    bool marking = false;
    add_words(&text, "");
    if (ahead)
        add_token(&decoder, row.inputs[start], &text);
    for (int32_t i = start; i < end; i++) {
        bool trained = row.targets[i] != NO_TARGET;
        if (trained != marking)
            add_words(&text, trained ? TRAINED_START : TRAINED_END);
        marking = trained;
        if (trained || i + ahead < end)
            add_token(&decoder, trained ? row.targets[i] : row.inputs[i + ahead], &text);
    }
    if (tokenizer)
        text_decode_end(&decoder, &text);
    add_words(&text, marking ? TRAINED_END : "");
    json_t *json = json_stringn(text.data, (size_t)text.bytes);
    free(text.data);
    return json;
}

static json_t *value_of(int32_t value) {
    return value == NO_TARGET ? json_null() : json_integer(value);
}

static json_t *list_of(const int32_t *values, int64_t count) {
    json_t *list = json_array();
    for (int64_t i = 0; i < count; i++)
        json_array_append_new(list, value_of(values[i]));
    return list;
}

static json_t *row_to_json(const Rows *rows, Row row, int64_t length, const Tokenizer *tokenizer) {
    int64_t used = min64(rows->filled, length);
    json_t *inputs = list_of(row.inputs, used), *targets = list_of(row.targets, used);
    json_t *documents = json_array();
    for (int32_t i = 0; i < used; i++) {
        if (row.starts[i] == i)
            json_array_append_new(
                documents,
                json_pack("{s:i, s:o?}", "start", i, "text",
                          document_text(tokenizer, row, i, min64(row.ends[i], used), true)));
    }
    return json_pack("{s:o, s:o, s:o, s:I}", "inputs", inputs, "targets", targets, "documents",
                     documents, "padding", (json_int_t)(length - used));
}

Status row_report_add(Rows *rows, int64_t index, int64_t shown, const Tokenizer *tokenizer,
                      json_t *samples) {
    int64_t length = rows->settings.seq_len;
    int32_t *arrays = NEW(int32_t, 4 * length);
    Row row = {arrays, arrays + length, arrays + 2 * length, arrays + 3 * length};
    Status status = rows_read(rows, index, row);
    if (status == OK) {
        json_t *sample = json_pack("{s:o, s:I}", "source", json_text(rows->dataset->name), "row",
                                   (json_int_t)index);
        json_object_update_new(sample, row_to_json(rows, row, shown, tokenizer));
        json_array_append_new(samples, sample);
    }
    free(arrays);
    return status;
}

/* One document alone is an encoder's. */
static json_t *example_to_json(const Example *example, int count, const Tokenizer *tokenizer) {
    Row row = {.inputs = example->ids, .targets = example->targets};
    json_t *documents = json_array();
    int32_t end = 0;
    for (int i = 0; i < count; i++) {
        int32_t start = end;
        end += example->lengths[i];
        json_array_append_new(documents,
                              json_pack("{s:i, s:o?}", "start", start, "text",
                                        document_text(tokenizer, row, start, end, count > 1)));
    }
    return json_pack("{s:o, s:o, s:o, s:o, s:o}", "inputs", list_of(example->ids, end), "targets",
                     list_of(example->targets, end), "types", list_of(example->types, end), "label",
                     value_of(example->label), "documents", documents);
}

Status row_report_add_example(Rows *rows, ExampleDraw draw, const Tokenizer *tokenizer,
                              json_t *samples) {
    int documents = rows->examples.reader->documents;
    int64_t room = documents * rows->settings.seq_len;
    int32_t *arrays = NEW(int32_t, 3 * room);
    Example example = {.ids = arrays, .targets = arrays + room, .types = arrays + 2 * room};
    Status status = rows_read_example(rows, draw, &example);
    if (status == OK) {
        json_t *sample = json_pack("{s:o, s:I}", "source", json_text(rows->dataset->name), "row",
                                   (json_int_t)draw.index);
        json_object_update_new(sample, example_to_json(&example, documents, tokenizer));
        json_array_append_new(samples, sample);
    }
    free(arrays);
    return status;
}

void row_report_print(const json_t *samples) {
    if (json_array_size(samples) > 0)
        printf("\n" TRAINED_START "these tokens" TRAINED_END " are trained on\n");
    for (size_t i = 0; i < json_array_size(samples); i++) {
        const json_t *sample = json_array_get(samples, i),
                     *documents = json_object_get(sample, "documents");
        for (size_t j = 0; j < json_array_size(documents); j++) {
            const json_t *document = json_array_get(documents, j);
            putchar('\n');
            print_line("--- sample %lld of %s, from position %lld",
                       json_integer_value(json_object_get(sample, "row")),
                       json_string_value(json_object_get(sample, "source")),
                       json_integer_value(json_object_get(document, "start")));
            const json_t *text = json_object_get(document, "text");
            print_block(json_string_value(text), (int64_t)json_string_length(text));
            putchar('\n');
        }
    }
}
