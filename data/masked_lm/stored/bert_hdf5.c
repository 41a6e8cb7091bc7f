/* The HDF5 files of NVIDIA's and MLPerf's BERT, in three layouts:
 *   fixed     [rows, length], padded with zeros; input_mask tells a row's length;
 *   variable  rows of varying length, without input_mask;
 *   packed    the same, with several examples in a row. packed_input_len and packed_masked_lm_len
 *             divide it, and positions count from the row's start.
 * Unless the row is packed, the first masked position of 0 ends their list.
 */
#include <stdlib.h>

#include "base/sort.h"
#include "data/formats/readers/hdf5_lists.h"
#include "data/formats/token_file.h"
#include "data/masked_lm/stored/example_format.h"

typedef enum { IDS, PADDING, TYPES, POSITIONS, LABELS, NEXT, LENGTHS, COUNTS, FIELDS } Field;

static const char *const field_names[FIELDS][3] = {
    [IDS] = {"input_ids"},
    [PADDING] = {"input_mask", "attention_mask"},
    [TYPES] = {"segment_ids", "token_type_ids"},
    [POSITIONS] = {"masked_lm_positions"},
    [LABELS] = {"masked_lm_ids"},
    [NEXT] = {"next_sentence_labels", "next_sentence_label"},
    [LENGTHS] = {"packed_input_len"},
    [COUNTS] = {"packed_masked_lm_len"}};

/* A packed file's marks count the examples before every MARK_ROWS rows, and then all of them. */
enum { MARK_ROWS = 32, COUNTED_ROWS = 512 * MARK_ROWS };

typedef struct {
    hid_t file;
    Hdf5Array arrays[FIELDS];
    Hdf5Lists lists[FIELDS]; /* of the rows that were read last */
    int64_t rows;
} Shard;

static bool has_suffix(const char *path) {
    return token_file_format_by_name(path) == &hdf5_format;
}

static bool recognises(const char *path) {
    hid_t file;
    File regular = {0};
    bool opens = file_open(path, &regular) == OK && hdf5_open(path, &file) == OK;
    file_close(&regular);
    if (!opens)
        return false;
    bool found = hdf5_has(file, field_names[POSITIONS][0]) ||
                 hdf5_has(file, field_names[LABELS][0]) || hdf5_has(file, field_names[NEXT][0]);
    hdf5_release(file);
    return found;
}

static bool has(const Shard *shard, Field field) {
    return shard->arrays[field].name != NULL;
}

static bool is_packed(const Shard *shard) {
    return has(shard, LENGTHS) || has(shard, COUNTS);
}

static bool is_needed(const Shard *shard, Field field) {
    switch (field) {
    case PADDING: return !shard->arrays[IDS].ragged && !is_packed(shard);
    case TYPES: return has(shard, NEXT);
    case NEXT: return false;
    case LENGTHS:
    case COUNTS: return is_packed(shard);
    default: return true;
    }
}

static Status check_array(const Shard *shard, Field field) {
    const Hdf5Array *array = &shard->arrays[field];
    if (!array->name)
        return is_needed(shard, field)
                   ? fail(ERROR_INPUT, "it has no data set named %s, which BERT's examples need",
                          field_names[field][0])
                   : OK;
    if (field != NEXT && array->dimensions == 1 && !array->ragged)
        return fail(ERROR_INPUT, "/%s has one dimension; it needs a row for each example",
                    array->name);
    TRY(hdf5_lists_check(array));
    if (hdf5_lists_count(array) != shard->rows)
        return fail(ERROR_INPUT, "/%s has %lld rows, and /input_ids has %lld", array->name,
                    (long long)hdf5_lists_count(array), (long long)shard->rows);
    return OK;
}

/* Close it even if this fails. */
static Status open_shard(const char *path, Shard *shard) {
    *shard = (Shard){0};
    TRY(hdf5_open(path, &shard->file));
    for (Field field = 0; field < FIELDS; field++)
        TRY(hdf5_array_open_any(shard->file, field_names[field], &shard->arrays[field]));
    shard->rows = hdf5_lists_count(&shard->arrays[IDS]);
    for (Field field = 0; field < FIELDS; field++)
        TRY(check_array(shard, field));
    return OK;
}

static void close_shard(Shard *shard) {
    for (Field field = 0; field < FIELDS; field++) {
        hdf5_array_close(&shard->arrays[field]);
        hdf5_lists_free(&shard->lists[field]);
    }
    hdf5_release(shard->file);
}

static Integers row_of(const Shard *shard, Field field, int64_t row) {
    const Hdf5Lists *lists = &shard->lists[field];
    if (!has(shard, field))
        return (Integers){0};
    return (Integers){lists->values + lists->starts[row],
                      lists->starts[row + 1] - lists->starts[row]};
}

static Integers before_zero(Integers list) {
    int64_t count = 0;
    while (count < list.count && list.values[count] != 0)
        count++;
    return (Integers){list.values, count};
}

static Status count_packed(Shard *shard, ExampleFile *file) {
    const Hdf5Array *lengths = &shard->arrays[LENGTHS];
    int64_t *counts = NEW(int64_t, COUNTED_ROWS);
    Status status = OK;
    for (int64_t row = 0; row < shard->rows; row++) {
        if (row % COUNTED_ROWS == 0)
            TRY_OR_DONE(hdf5_lists_measure(
                lengths, (Span){row, min64(COUNTED_ROWS, shard->rows - row)}, counts));
        if (row % MARK_ROWS == 0)
            APPEND(file->marks, file->mark_count) = file->examples;
        file->examples += counts[row % COUNTED_ROWS];
    }
    APPEND(file->marks, file->mark_count) = file->examples;
done:
    free(counts);
    return status;
}

static void note_unused(const Shard *shard, FormatContext *context) {
    H5G_info_t root = {0};
    H5Gget_info(shard->file, &root);
    for (hsize_t i = 0; i < root.nlinks && i < FIELDS + MAX_UNUSED_NAMES; i++) {
        char name[256] = "";
        H5Lget_name_by_idx(shard->file, ".", H5_INDEX_NAME, H5_ITER_INC, i, name, sizeof name,
                           H5P_DEFAULT);
        bool used = !*name;
        for (Field field = 0; field < FIELDS; field++)
            used |= has(shard, field) && strcmp(name, shard->arrays[field].name) == 0;
        if (!used)
            format_note_unused(context, name);
    }
}

static Status measure(FormatContext *context, ExampleFile *file, Names *parts) {
    Status status;
    Shard shard;
    TRY_OR_DONE(open_shard(file->path, &shard));
    note_unused(&shard, context);
    file->masked = true;
    file->labelled = has(&shard, NEXT);
    file->layout = is_packed(&shard)          ? "BERT HDF5, packed"
                   : shard.arrays[IDS].ragged ? "BERT HDF5, variable"
                                              : "BERT HDF5, fixed";
    for (Field field = 0; field < FIELDS; field++) {
        file->reading_bytes += shard.arrays[field].cache_bytes;
        hdf5_array_list_files(&shard.arrays[field], parts);
    }
    file->longest = shard.arrays[IDS].ragged ? 0 : shard.arrays[IDS].columns;
    if (!is_packed(&shard))
        file->examples = shard.rows;
    else if (shard.arrays[LENGTHS].ragged)
        status = count_packed(&shard, file);
    else
        status = fail(ERROR_INPUT, "/packed_input_len must have rows of varying length");
done:
    close_shard(&shard);
    return status;
}

static Status check_count(const Shard *shard, Field field, int64_t row, Field other,
                          int64_t count) {
    int64_t own = row_of(shard, field, row).count;
    if (!has(shard, field) || own == count)
        return OK;
    return fail(ERROR_INPUT, "/%s has %lld values, where /%s calls for %lld",
                shard->arrays[field].name, (long long)own, shard->arrays[other].name,
                (long long)count);
}

static Status strip_padding(const Shard *shard, int64_t row, Integers *tokens) {
    Integers mask = row_of(shard, PADDING, row);
    TRY(check_count(shard, PADDING, row, IDS, tokens->count));
    tokens->count = before_zero(mask).count;
    for (int64_t i = 0; i < mask.count; i++)
        if (mask.values[i] != (i < tokens->count))
            return fail(ERROR_INPUT,
                        "/%s must be ones and then zeros, and has %lld at position %lld",
                        shard->arrays[PADDING].name, (long long)mask.values[i], (long long)i);
    return OK;
}

static StoredExample whole_row(const Shard *shard, int64_t row) {
    return (StoredExample){.tokens = row_of(shard, IDS, row),
                           .types = row_of(shard, TYPES, row).values,
                           .positions = row_of(shard, POSITIONS, row),
                           .labels = row_of(shard, LABELS, row),
                           .next_sentence = row_of(shard, NEXT, row).values};
}

static Status add_row(const Shard *shard, int64_t row, ExampleBlock *block) {
    StoredExample example = whole_row(shard, row);
    TRY(check_count(shard, TYPES, row, IDS, example.tokens.count));
    TRY(check_count(shard, LABELS, row, POSITIONS, example.positions.count));
    TRY(check_count(shard, NEXT, row, IDS, 1));
    if (has(shard, PADDING))
        TRY(strip_padding(shard, row, &example.tokens));
    example.positions = before_zero(example.positions);
    example.labels.count = example.positions.count;
    return example_block_add(block, &example);
}

/* The values of `parts` are the sizes of the examples' shares of `whole`. */
static Status check_division(const Shard *shard, int64_t row, Field parts, Field whole) {
    Integers sizes = row_of(shard, parts, row);
    int64_t sum = 0;
    for (int64_t i = 0; i < sizes.count; i++)
        if (sizes.values[i] < 0 || __builtin_add_overflow(sum, sizes.values[i], &sum))
            return fail(ERROR_INPUT, "/%s holds %lld", shard->arrays[parts].name,
                        (long long)sizes.values[i]);
    return check_count(shard, whole, row, parts, sum);
}

static Status check_packed_row(const Shard *shard, int64_t row) {
    int64_t examples = row_of(shard, LENGTHS, row).count;
    TRY(check_count(shard, COUNTS, row, LENGTHS, examples));
    TRY(check_count(shard, NEXT, row, LENGTHS, examples));
    TRY(check_division(shard, row, LENGTHS, IDS));
    TRY(check_division(shard, row, LENGTHS, TYPES));
    TRY(check_division(shard, row, COUNTS, POSITIONS));
    return check_division(shard, row, COUNTS, LABELS);
}

/* `wanted` counts from the row's first example. */
static Status add_packed_row(const Shard *shard, int64_t row, Span wanted, ExampleBlock *block) {
    Integers lengths = row_of(shard, LENGTHS, row), counts = row_of(shard, COUNTS, row);
    StoredExample example = whole_row(shard, row);
    TRY(check_packed_row(shard, row));
    for (int64_t i = 0; i < min64(lengths.count, wanted.first + wanted.count); i++) {
        int64_t length = example.tokens.count = lengths.values[i];
        int64_t count = example.positions.count = example.labels.count = counts.values[i];
        if (i >= wanted.first)
            TRY(error_context(example_block_add(block, &example), "example %lld", (long long)i));
        example.origin += length;
        example.tokens.values += length;
        example.positions.values += count;
        example.labels.values += count;
        example.types = example.types ? example.types + length : NULL;
        example.next_sentence = example.next_sentence ? example.next_sentence + 1 : NULL;
    }
    return OK;
}

/* The rows that hold these examples, which then count from the first of those rows. */
static Span find_rows(const ExampleFile *file, int64_t rows, Span *examples) {
    if (!file->marks) {
        Span same = *examples;
        examples->first = 0;
        return same;
    }
    int64_t first = last_not_above(file->marks, file->mark_count, examples->first);
    int64_t last =
        last_not_above(file->marks, file->mark_count, examples->first + examples->count - 1);
    examples->first -= file->marks[first];
    return (Span){first * MARK_ROWS, min64(rows, (last + 1) * MARK_ROWS) - first * MARK_ROWS};
}

static Status add_rows(Shard *shard, Span rows, Span wanted, ExampleBlock *block) {
    for (Field field = 0; field < FIELDS; field++)
        if (has(shard, field))
            TRY(hdf5_lists_read(&shard->arrays[field], rows, &shard->lists[field]));
    for (int64_t row = 0; row < rows.count && wanted.first + wanted.count > 0; row++) {
        Status status = is_packed(shard) ? add_packed_row(shard, row, wanted, block)
                                         : add_row(shard, row, block);
        TRY(error_context(status, "row %lld", (long long)(rows.first + row)));
        wanted.first -= is_packed(shard) ? row_of(shard, LENGTHS, row).count : 1;
    }
    return OK;
}

static Status read_examples(FormatContext *context, const ExampleFile *file, Span examples,
                            ExampleBlock *block) {
    (void)context;
    Status status;
    Shard shard;
    TRY_OR_DONE(open_shard(file->path, &shard));
    Span rows = find_rows(file, shard.rows, &examples);
    status = rows.count > 0 && rows.first + rows.count <= shard.rows
                 ? add_rows(&shard, rows, examples, block)
                 : fail(ERROR_INPUT, "it changed while it was in use");
done:
    close_shard(&shard);
    return status;
}

const ExampleFormat bert_hdf5_format = {
    .has_suffix = has_suffix, .recognises = recognises, .measure = measure, .read = read_examples};
