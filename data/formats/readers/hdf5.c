/* HDF5 files of tokens, in three layouts:
 *   a stream  one dimension, with /document_offsets and /loss_mask if they are there;
 *   rows      [n, length], each a document, with a mask of its padding, a loss mask or labels;
 *   Cerebras  [n, 3, length]: ids, a loss mask, and labels that are already shifted.
 */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "data/formats/readers/flat.h"
#include "data/formats/readers/hdf5_array.h"

enum { PLANE_MASK = 1, PLANE_LABELS = 2, CEREBRAS_PLANES = 3 };
enum { LEAST_USER_BLOCK = 512 };
enum { IGNORED_LABEL = -100, SCAN_VALUES = 1 << 16, MAX_ROW = 1 << 24 };
/* What the library holds of an open file, and of the index of its chunks. */
enum { OPEN_BYTES = 1 << 20, MAX_INDEX_BYTES = 64 << 20, BYTES_AN_INDEX_BYTE = 128 };

typedef struct {
    hid_t file; /* 0 once its arrays are read without the library */
    Hdf5Array ids, offsets, padding, mask, labels;
    char only_name[256];
} Shard;

#define ARRAYS_OF(s)                                                                               \
    { &(s)->ids, &(s)->offsets, &(s)->padding, &(s)->mask, &(s)->labels }
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The signature may follow a user block of 512 bytes times any power of two. A large one is looked
 * for only in a file that is named as HDF5. */
static bool recognises(const char *path, const unsigned char *start) {
    for (int at = 0; at < SNIFF_BYTES; at = at ? 2 * at : LEAST_USER_BLOCK)
        if (memcmp(start + at, "\x89HDF\r\n\x1a\n", 8) == 0)
            return true;
    hid_t file = 0;
    bool opens = (path_has_suffix(path, ".h5") || path_has_suffix(path, ".hdf5")) &&
                 hdf5_open(path, &file) == OK;
    hdf5_release(file);
    return opens;
}

/* Leaves `value` alone if the attribute is missing or is not one value of that type. */
static void read_attribute(hid_t file, const char *name, hid_t type, void *value) {
    if (H5Aexists(file, name) <= 0)
        return;
    hid_t attribute = H5Aopen(file, name, H5P_DEFAULT), space = H5Aget_space(attribute);
    if (H5Sget_simple_extent_npoints(space) == 1)
        H5Aread(attribute, type, value);
    hdf5_release(space);
    hdf5_release(attribute);
}

static Status read_attributes(const Shard *shard, TokenFile *file) {
    int64_t version = SHARD_FORMAT_VERSION;
    read_attribute(shard->file, VERSION_ATTRIBUTE, H5T_NATIVE_INT64, &version);
    if (version > PAIRS_FORMAT_VERSION)
        return fail(ERROR_INPUT, "it has format version %lld, from a newer Tessera; upgrade",
                    (long long)version);
    file->paired = version == PAIRS_FORMAT_VERSION;
    if (file->paired && !hdf5_has(shard->file, ORIGINS_DATASET))
        return fail(ERROR_INPUT, "its format version is that of preferences, but it has no /%s",
                    ORIGINS_DATASET);
    int64_t apart = 0;
    read_attribute(shard->file, APART_ATTRIBUTE, H5T_NATIVE_INT64, &apart);
    file->apart = apart;
    hid_t text = H5Tcopy(H5T_C_S1);
    H5Tset_size(text, sizeof file->tokenizer - 1);
    read_attribute(shard->file, TOKENIZER_ATTRIBUTE, text, file->tokenizer);
    hdf5_release(text);
    return OK;
}

static Status open_arrays(Shard *shard) {
    H5G_info_t root = {0};
    if (H5Gget_info(shard->file, &root) >= 0 && root.nlinks == 1)
        H5Lget_name_by_idx(shard->file, ".", H5_INDEX_NAME, H5_ITER_INC, 0, shard->only_name,
                           sizeof shard->only_name, H5P_DEFAULT);
    if (hdf5_has(shard->file, "masked_lm_positions") || hdf5_has(shard->file, "masked_lm_ids"))
        return fail(
            ERROR_INPUT,
            "it is a BERT shard, whose input_ids are already masked; train an encoder such as "
            "bert-base on it, or prepare the text again");
    TRY(hdf5_array_open(
        shard->file,
        NAMES(TOKENS_DATASET, "input_ids", "data", shard->only_name[0] ? shard->only_name : NULL),
        &shard->ids));
    if (!shard->ids.name)
        return fail(ERROR_INPUT,
                    "it has no data set named tokens, input_ids or data, and not just one");
    TRY(hdf5_array_open(shard->file, NAMES(OFFSETS_DATASET), &shard->offsets));
    TRY(hdf5_array_open(shard->file, NAMES("attention_mask", "input_mask"), &shard->padding));
    TRY(hdf5_array_open(shard->file, NAMES("loss_mask"), &shard->mask));
    return hdf5_array_open(shard->file, NAMES("labels"), &shard->labels);
}

static Status check_companions(const Shard *shard, TokenFile *file) {
    const Hdf5Array *ids = &shard->ids,
                    *companions[] = {&shard->padding, &shard->mask, &shard->labels};
    file->caches = ids->compressed;
    for (int i = 0; i < COUNT_OF(companions); i++) {
        const Hdf5Array *array = companions[i];
        if (!array->name)
            continue;
        if (array->dimensions != ids->dimensions || array->rows != ids->rows ||
            array->columns != ids->columns || file->shifted)
            return fail(ERROR_INPUT, "/%s does not fit the shape of /%s", array->name, ids->name);
        if (ids->dimensions == 1 && (!shard->offsets.name || array == &shard->padding))
            return fail(ERROR_INPUT, "/%s needs /%s in rows, one for each example", array->name,
                        ids->name);
        file->masked = true;
        file->caches |= array->compressed;
    }
    return OK;
}

static Status check_offsets(const Shard *shard, TokenFile *file) {
    int64_t first = -1, last = -1;
    file->documents = shard->offsets.columns - 1;
    if (shard->offsets.dimensions == 1 && file->documents >= 0) {
        TRY(hdf5_array_read(&shard->offsets, 0, 0, 1, &first));
        TRY(hdf5_array_read(&shard->offsets, 0, file->documents, 1, &last));
    }
    if (first != 0 || last != file->count)
        return fail(ERROR_INPUT,
                    "/" OFFSETS_DATASET " must run from 0 to the number of tokens, %lld",
                    (long long)file->count);
    return OK;
}

/* Packed data has a boundary in its first rows, so only those are read: positions that start again
 * at 0, 1, or a mask that numbers a second document. */
static Status find_boundary(const Hdf5Array *array, bool are_positions, bool *found) {
    int64_t count = array->name ? min64(SCAN_VALUES, array->rows * array->columns) : 0;
    int64_t *values = NEW(int64_t, count);
    Status status = count > 0 ? hdf5_array_read(array, 0, 0, count, values) : OK;
    for (int64_t i = 0; i < count && status == OK; i++)
        *found |= are_positions ? i % array->columns >= 2 && values[i - 2] > 1 &&
                                      values[i - 1] == 0 && values[i] == 1
                                : values[i] > 1;
    free(values);
    return status;
}

static Status check_unpacked(TokenFile *file) {
    const Shard *shard = file->state;
    if (shard->offsets.name)
        return OK;
    Status status;
    Hdf5Array positions;
    bool packed = hdf5_has(shard->file, "seq_lengths") || hdf5_has(shard->file, "cu_seqlens");
    TRY_OR_DONE(hdf5_array_open(shard->file, NAMES("position_ids"), &positions));
    TRY_OR_DONE(find_boundary(&positions, true, &packed));
    TRY_OR_DONE(find_boundary(&shard->padding, false, &packed));
    if (packed)
        status = fail(ERROR_INPUT,
                      "its seq_lengths, cu_seqlens, position_ids or attention_mask record several "
                      "documents in a row, which is not read from HDF5; give prepare the rows as "
                      "JSON or Parquet");
done:
    hdf5_array_close(&positions);
    return status;
}

static Status open_shard(TokenFile *file) {
    Shard *shard = file->state = NEW(Shard, 1);
    const Hdf5Array *ids = &shard->ids;
    TRY(hdf5_open(file->file.path, &shard->file));
    TRY(read_attributes(shard, file));
    TRY(open_arrays(shard));
    file->open_bytes = OPEN_BYTES + min64(MAX_INDEX_BYTES, file->file.bytes / BYTES_AN_INDEX_BYTE) +
                       ids->cache_bytes + shard->offsets.cache_bytes + shard->padding.cache_bytes +
                       shard->mask.cache_bytes + shard->labels.cache_bytes;
    file->state_bytes = sizeof *shard;
    file->count = ids->rows * ids->columns;
    file->masked = file->shifted = ids->dimensions == 3;
    if (file->shifted && ids->planes != CEREBRAS_PLANES)
        return fail(ERROR_INPUT,
                    "/%s has three dimensions, but not ids, a mask and labels along the second",
                    ids->name);
    TRY(check_companions(shard, file));
    if (ids->dimensions == 1)
        return shard->offsets.name ? check_offsets(shard, file) : OK;
    if (ids->columns > MAX_ROW)
        return fail(ERROR_INPUT, "the rows of /%s are over %d tokens long", ids->name, MAX_ROW);
    file->documents = file->count ? ids->rows : 0;
    return OK;
}

static Status read_shard(TokenFile *file, int64_t first, int64_t count, int64_t *ids) {
    const Shard *shard = file->state;
    return error_context(hdf5_array_read(&shard->ids, 0, first, count, ids), "%s", file->file.path);
}

/* Narrows a row's span to its example. Padding may be on either side. Where no mask gives it, the
 * tokens after the last target are dropped, since nothing depends on them. */
static Status trim_row(const Shard *shard, const Hdf5Array *guide, const int64_t *values,
                       Span *span) {
    int64_t absent = guide == &shard->labels ? IGNORED_LABEL : 0, start = 0, end = span->count;
    while (end > 0 && values[end - 1] == absent)
        end--;
    while (guide == &shard->padding && start < end && values[start] == 0)
        start++;
    for (int64_t i = start; guide == &shard->padding && i < end; i++)
        if (values[i] == 0)
            return fail(ERROR_INPUT, "row %lld of /%s has padding between its tokens",
                        (long long)(span->first / span->count), guide->name);
    *span = (Span){span->first + start, end - start};
    return OK;
}

static Status trim_rows(const TokenFile *file, int64_t count, Span *spans) {
    const Shard *shard = file->state;
    const Hdf5Array *guide = file->shifted         ? &shard->ids
                             : shard->padding.name ? &shard->padding
                             : shard->mask.name    ? &shard->mask
                                                   : &shard->labels;
    int64_t width = guide->columns, block = max64(1, SCAN_VALUES / width);
    int64_t *values = memory_resize(NULL, block * width, sizeof *values);
    Status status = OK;
    for (int64_t row = 0; row < count && status == OK; row++) {
        if (row % block == 0)
            status = hdf5_array_read(guide, file->shifted ? PLANE_MASK : 0, spans[row].first,
                                     min64(block, count - row) * width, values);
        if (status == OK)
            status = trim_row(shard, guide, values + row % block * width, &spans[row]);
    }
    free(values);
    return status;
}

static Status read_documents(TokenFile *file, int64_t first, int64_t count, Span *spans) {
    const Shard *shard = file->state;
    Status status = OK;
    if (shard->ids.dimensions == 1) {
        int64_t *offsets = NEW(int64_t, count + 1);
        status = hdf5_array_read(&shard->offsets, 0, first, count + 1, offsets);
        spans_between(offsets, count, spans);
        free(offsets);
    } else {
        for (int64_t i = 0; i < count; i++)
            spans[i] = (Span){(first + i) * shard->ids.columns, shard->ids.columns};
        if (file->masked)
            status = trim_rows(file, count, spans);
    }
    return error_context(status, "%s", file->file.path);
}

static Status read_example(TokenFile *file, int64_t first, int64_t count, int64_t *ids,
                           int64_t *targets) {
    const Shard *shard = file->state;
    bool shifted = file->shifted, labelled = shifted || shard->labels.name;
    const Hdf5Array *mask = shifted ? &shard->ids : &shard->mask;
    int64_t *trained = NEW(int64_t, count), next = first + !shifted;
    Status status = hdf5_array_read(&shard->ids, 0, first, count + !labelled, ids);
    if (status == OK && labelled)
        status = hdf5_array_read(shifted ? &shard->ids : &shard->labels, shifted ? PLANE_LABELS : 0,
                                 next, count, targets);
    if (status == OK && mask->name)
        status = hdf5_array_read(mask, shifted ? PLANE_MASK : 0, next, count, trained);
    const int64_t *labels = labelled ? targets : ids + 1;
    /* Written to compile without branches, which a mask makes hard to predict. */
    int64_t unmasked = !mask->name;
    for (int64_t i = 0; i < count && status == OK; i++) {
        int64_t label = labels[i] == IGNORED_LABEL ? NO_TARGET : labels[i];
        targets[i] = (trained[i] | unmasked) ? label : NO_TARGET;
    }
    free(trained);
    return error_context(status, "%s", file->file.path);
}

static void list_sides(const TokenFile *file, Names *paths) {
    const Shard *shard = file->state;
    const Hdf5Array *arrays[] = ARRAYS_OF(shard);
    for (int i = 0; i < COUNT_OF(arrays); i++)
        hdf5_array_list_files(arrays[i], paths);
}

static void close_shard(TokenFile *file) {
    Shard *shard = file->state;
    Hdf5Array *arrays[] = ARRAYS_OF(shard);
    for (int i = 0; i < COUNT_OF(arrays); i++)
        hdf5_array_close(arrays[i]);
    hdf5_release(shard->file);
    shard->file = 0;
}

static bool detach_shard(TokenFile *file) {
    Shard *shard = file->state;
    Hdf5Array *arrays[] = ARRAYS_OF(shard);
    for (int i = 0; shard->file && i < COUNT_OF(arrays); i++)
        if (!hdf5_array_locate(arrays[i], &file->file))
            return false;
    close_shard(file);
    return true;
}

const TokenFormat hdf5_format = {.name = "HDF5",
                                 .suffixes = {".h5", ".hdf5"},
                                 .recognises = recognises,
                                 .open = open_shard,
                                 .read = read_shard,
                                 .read_documents = read_documents,
                                 .read_example = read_example,
                                 .list_sides = list_sides,
                                 .close = close_shard,
                                 .detach = detach_shard,
                                 .check = check_unpacked};
