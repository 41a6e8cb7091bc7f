/* The Parquet files of NVIDIA's LDDL. A row has the two segments as WordPiece strings with spaces
 * between, and without [CLS] or [SEP]. In a masked file they are masked already, and the positions
 * are a whole .npy file. Length bins are only files of another suffix, .parquet_K. */
#include <stdlib.h>

#include "data/formats/readers/flat.h"
#include "data/formats/readers/npy.h"
#include "data/masked_lm/stored/example_format.h"
#include "data/selection/splits.h"

typedef enum { A, B, NEXT, LENGTH, POSITIONS, LABELS, FIELDS } Field;

static const char *const field_names[FIELDS + 1] = {
    "A", "B", "is_random_next", "num_tokens", "masked_lm_positions", "masked_lm_labels"};

/* What Arrow's libraries and a few pages of each column take, in tessera-arrow. */
#define READING_BYTES (96 * MIB)

/* Room for one row's values. */
typedef struct {
    int64_t *tokens, *types, *positions, *labels;
    char *word;
} Scratch;

static bool recognises(const char *path) {
    return (split_is_parquet(path) && !path_has_suffix(path, ".parquet")) ||
           parquet_names_column(path, field_names[NEXT]) ||
           parquet_names_column(path, field_names[LABELS]) ||
           (parquet_names_column(path, field_names[LENGTH]) &&
            parquet_names_column(path, field_names[A]));
}

static bool has(const ParquetRows *table, Field field) {
    return table->columns[field].kind != COLUMN_ABSENT;
}

static Status check_columns(const ParquetRows *table) {
    bool masked = has(table, POSITIONS) || has(table, LABELS);
    for (Field field = 0; field < FIELDS; field++) {
        bool numbers = field == NEXT || field == LENGTH;
        if (!has(table, field) && field != LENGTH && (masked || field < POSITIONS))
            return fail(ERROR_INPUT, "it has no column named %s, which LDDL's examples need",
                        field_names[field]);
        if (has(table, field) &&
            table->columns[field].kind != (numbers ? COLUMN_OF_INTEGERS : COLUMN_OF_BYTES))
            return fail(ERROR_INPUT, "its column %s must hold %s, as LDDL writes it",
                        field_names[field],
                        numbers              ? "integers or booleans"
                        : field == POSITIONS ? "the bytes of a .npy file"
                                             : "strings");
    }
    return OK;
}

static Status measure(FormatContext *context, ExampleFile *file, Names *parts) {
    (void)parts;
    ParquetRows *table = &context->parquet;
    TRY(parquet_rows_read(table, file->path, field_names, 0, 0));
    for (const char *name = table->others; *name; name += strlen(name) + 1)
        format_note_unused(context, name);
    file->examples = table->rows;
    file->masked = has(table, POSITIONS);
    file->labelled = true;
    file->layout = file->masked ? "LDDL Parquet, masked" : "LDDL Parquet";
    file->reading_bytes = READING_BYTES;
    return check_columns(table);
}

/* Adds the ids of the cell's words to the `count` in `ids`. */
static Status look_up(const FormatContext *context, Field field, int64_t row, char *word,
                      int64_t *ids, int64_t *count) {
    ParquetCell cell = context->parquet.columns[field].cells[row];
    for (const char *at = cell.bytes, *end = at + cell.value; at < end; at++) {
        const char *space = memchr(at, ' ', (size_t)(end - at));
        size_t length = (size_t)((space ? space : end) - at);
        if (length == 0)
            continue;
        memcpy(word, at, length);
        word[length] = '\0';
        int32_t id = strlen(word) == length ? tokenizer_id(context->tokenizer, word) : NO_TOKEN;
        if (id == NO_TOKEN)
            return fail(ERROR_INPUT,
                        "its %s has \"%.100s\", which is not a token of the tokenizer; use the "
                        "vocabulary that LDDL was given",
                        field_names[field], word);
        ids[(*count)++] = id;
        at += length;
    }
    return OK;
}

static Status read_tokens(const FormatContext *context, int64_t row, Scratch scratch,
                          int64_t *count) {
    const ParquetRows *table = &context->parquet;
    scratch.tokens[0] = context->first;
    *count = 1;
    for (int64_t type = 0, typed = 0; type < 2; type++) {
        TRY(look_up(context, type ? B : A, row, scratch.word, scratch.tokens, count));
        scratch.tokens[(*count)++] = context->separator;
        while (typed < *count)
            scratch.types[typed++] = type;
    }
    if (has(table, LENGTH) && table->columns[LENGTH].cells[row].value != *count)
        return fail(ERROR_INPUT,
                    "its num_tokens is %lld, but A and B make %lld with [CLS] and two [SEP]",
                    (long long)table->columns[LENGTH].cells[row].value, (long long)*count);
    return OK;
}

static Status read_positions(ParquetCell cell, int64_t *positions, int64_t *count) {
    NpyArray array;
    TRY(npy_parse(cell.bytes, cell.value, &array));
    int64_t bytes = cell.value - array.start;
    if (bytes % array.type.width != 0 || bytes / array.type.width != array.count)
        return fail(ERROR_INPUT, "it should have %lld values and holds %lld bytes",
                    (long long)array.count, (long long)bytes);
    memcpy(positions, cell.bytes + array.start, (size_t)bytes);
    integers_widen(array.type, positions, *count = array.count);
    return OK;
}

static Status add_row(const FormatContext *context, int64_t row, Scratch scratch,
                      ExampleBlock *block) {
    const ParquetRows *table = &context->parquet;
    for (Field field = 0; field < FIELDS; field++)
        if (has(table, field) && table->columns[field].cells[row].is_null)
            return fail(ERROR_INPUT, "its %s is null", field_names[field]);
    StoredExample example = {.tokens.values = scratch.tokens,
                             .types = scratch.types,
                             .positions.values = scratch.positions,
                             .labels.values = scratch.labels,
                             .next_sentence = &table->columns[NEXT].cells[row].value};
    TRY(read_tokens(context, row, scratch, &example.tokens.count));
    if (has(table, POSITIONS)) {
        TRY(error_context(read_positions(table->columns[POSITIONS].cells[row], scratch.positions,
                                         &example.positions.count),
                          "its %s", field_names[POSITIONS]));
        TRY(look_up(context, LABELS, row, scratch.word, scratch.labels, &example.labels.count));
    }
    return example_block_add(block, &example);
}

/* No list of a row has more values than the row has bytes. */
static int64_t most_values(const ParquetRows *table, int64_t rows) {
    int64_t most = 0;
    for (int64_t row = 0; row < rows; row++) {
        int64_t bytes = 0;
        for (Field field = 0; field < FIELDS; field++)
            if (table->columns[field].kind == COLUMN_OF_BYTES)
                bytes += table->columns[field].cells[row].value;
        most = max64(most, bytes);
    }
    return most + PAIR_FRAME;
}

static Status read_examples(FormatContext *context, const ExampleFile *file, Span examples,
                            ExampleBlock *block) {
    TRY(parquet_rows_read(&context->parquet, file->path, field_names, examples.first,
                          examples.count));
    TRY(check_columns(&context->parquet));
    Status status = OK;
    int64_t room = most_values(&context->parquet, examples.count), *lists = NEW(int64_t, 4 * room);
    Scratch scratch = {lists, lists + room, lists + 2 * room, lists + 3 * room, NEW(char, room)};
    for (int64_t row = 0; row < examples.count && status == OK; row++)
        status = error_context(add_row(context, row, scratch, block), "row %lld",
                               (long long)examples.first + row);
    free(lists);
    free(scratch.word);
    return status;
}

const ExampleFormat lddl_format = {.needs_tokenizer = true,
                                   .has_suffix = split_is_parquet,
                                   .recognises = recognises,
                                   .measure = measure,
                                   .read = read_examples};
