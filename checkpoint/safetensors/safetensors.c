#include "checkpoint/safetensors/safetensors.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"

#define MAX_HEADER_BYTES (100 * MIB)
#define MAX_ELEMENTS ((int64_t)1 << 48)
#define METADATA "__metadata__"
#define SIGNATURE_KEY "tessera_version"
#define CUT_SHORT "download or copy it again"

static const char *const type_names[] = {
    [DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_F16] = "F16"};

typedef struct {
    int64_t first, end;
} Extent;

static Extent extent_of(const json_t *entry) {
    const json_t *range = json_object_get(entry, "data_offsets");
    const json_t *first = json_array_get(range, 0), *end = json_array_get(range, 1);
    if (json_array_size(range) != 2 || !json_is_integer(first) || !json_is_integer(end))
        return (Extent){-1, -1};
    return (Extent){json_integer_value(first), json_integer_value(end)};
}

static int compare_extents(const void *left, const void *right) {
    const Extent *a = left, *b = right;
    return a->first != b->first ? (a->first > b->first) - (a->first < b->first)
                                : (a->end > b->end) - (a->end < b->end);
}

static Status check_coverage(json_t *entries, int64_t data_bytes) {
    Status status = OK;
    Extent *extents = NEW(Extent, (int64_t)json_object_size(entries));
    int64_t count = 0, covered = 0;
    const char *name;
    json_t *entry;
    json_object_foreach(entries, name, entry) {
        Extent extent = extents[count++] = extent_of(entry);
        if (extent.first < 0 || extent.end < extent.first)
            TRY_OR_DONE(fail(ERROR_INPUT, "%.200s: its data_offsets are not a range", name));
        if (extent.end > data_bytes)
            TRY_OR_DONE(fail(
                ERROR_INPUT,
                "%.200s: it ends past the end of the file, which is cut short; " CUT_SHORT, name));
    }
    qsort(extents, (size_t)count, sizeof *extents, compare_extents);
    for (int64_t i = 0; i < count; covered = extents[i++].end)
        if (extents[i].first != covered)
            TRY_OR_DONE(fail(ERROR_INPUT, "its tensors overlap or leave a gap; " CUT_SHORT));
    if (covered != data_bytes)
        status = fail(ERROR_INPUT, "it has %lld bytes after its last tensor; " CUT_SHORT,
                      (long long)(data_bytes - covered));
done:
    free(extents);
    return status;
}

Status safetensors_read_header(const File *file, json_t **entries, int64_t *start) {
    int64_t length;
    char first[8] = "";
    if (file->bytes >= 8)
        TRY(file_read(file, 0, first, sizeof first));
    if (memcmp(first, "version ", 8) == 0)
        return fail(ERROR_INPUT, "it is a Git LFS pointer, not the weights; run 'git lfs pull'");
    memcpy(&length, first, sizeof length);
    if (length < 2 || length > min64(MAX_HEADER_BYTES, file->bytes - 8))
        return fail(ERROR_INPUT, "it is not a safetensors file, or is cut short; " CUT_SHORT);
    Status status;
    const char *outer = memory_note_reading(file->path);
    char *text = NEW(char, length);
    json_t *header = NULL;
    TRY_OR_DONE(file_read(file, 8, text, length));
    TRY_OR_DONE(json_parse(text, length, &header));
    json_object_del(header, METADATA);
    *start = 8 + length;
    TRY_OR_DONE(check_coverage(header, file->bytes - *start));
    *entries = json_incref(header);
done:
    memory_note_reading(outer);
    json_decref(header);
    free(text);
    return status;
}

static json_t *shape_to_json(FileShape shape) {
    json_t *sizes = json_array();
    for (int i = 0; i < shape.count; i++)
        json_array_append_new(sizes, json_integer(shape.sizes[i]));
    return sizes;
}

int64_t file_shape_elements(FileShape shape) {
    int64_t elements = 1;
    for (int i = 0; i < shape.count; i++)
        elements *= shape.sizes[i];
    return elements;
}

static int64_t bytes_of(FileShape shape, DType dtype) {
    return file_shape_elements(shape) * dtype_size(dtype);
}

static Status check_shape(const json_t *given, FileShape shape) {
    json_t *wanted = shape_to_json(shape);
    Status status = OK;
    if (!json_equal(given, wanted)) {
        char *is = json_dumps(given, 0), *should = json_dumps(wanted, 0);
        status = fail(ERROR_INPUT, "its shape is %.60s, and the configuration makes it %s",
                      is ? is : "missing", should ? should : "another");
        free(is);
        free(should);
    }
    json_decref(wanted);
    return status;
}

Status file_shape_check(FileShape shape, FileShape wanted) {
    json_t *given = shape_to_json(shape);
    Status status = check_shape(given, wanted);
    json_decref(given);
    return status;
}

Status safetensors_check_shape(const json_t *entry, FileShape shape) {
    return check_shape(json_object_get(entry, "shape"), shape);
}

Status safetensors_shape(const json_t *entry, FileShape *shape) {
    const json_t *sizes = json_object_get(entry, "shape");
    int64_t room = MAX_ELEMENTS;
    *shape = (FileShape){0};
    while (shape->count < (int)json_array_size(sizes)) {
        int64_t size = json_integer_value(json_array_get(sizes, (size_t)shape->count));
        if (shape->count == COUNT_OF(shape->sizes) || size < 1 || size > room)
            return fail(ERROR_INPUT, "its shape is not that of a weight");
        room /= size;
        shape->sizes[shape->count++] = size;
    }
    return OK;
}

/* The first number in a type's name is its bits. */
Status safetensors_check_any(const json_t *entry, int *element_bytes) {
    const char *name = "";
    TRY(json_optional_string(entry, "dtype", &name));
    long bits = strcmp(name, "BOOL") == 0 ? 8 : strtol(name + strcspn(name, "123456789"), NULL, 10);
    const json_t *sizes = json_object_get(entry, "shape");
    if (bits < 1 || bits > 64 || !json_is_array(sizes))
        return fail(ERROR_INPUT, "its dtype or its shape is not one of safetensors'");
    double bytes = (double)bits / 8;
    for (size_t i = 0; i < json_array_size(sizes); i++)
        bytes *= (double)json_integer_value(json_array_get(sizes, i));
    Extent extent = extent_of(entry);
    *element_bytes = (int)(bits + 7) / 8;
    return bytes == (double)(extent.end - extent.first)
               ? OK
               : fail(ERROR_INPUT, "its data_offsets do not match its shape");
}

Status safetensors_check(const json_t *entry, FileShape shape, DType *dtype) {
    const char *name = "missing";
    TRY(json_optional_string(entry, "dtype", &name));
    int type = 0;
    while (type < COUNT_OF(type_names) && strcmp(name, type_names[type]) != 0)
        type++;
    if (type == COUNT_OF(type_names))
        return fail(
            ERROR_INPUT,
            "its dtype is %.20s; F32, BF16 and F16 are supported, and quantised weights "
            "only as a quantization_config describes them: use the model that they were made from",
            name);
    TRY(safetensors_check_shape(entry, shape));
    Extent extent = extent_of(entry);
    if (extent.end - extent.first != bytes_of(shape, (DType)type))
        return fail(ERROR_INPUT, "its data_offsets do not match its shape");
    *dtype = (DType)type;
    return OK;
}

void safetensors_sign(SafetensorsHeader *header) {
    header->entries =
        json_pack("{s:{s:s, s:s}}", METADATA, "format", "pt", SIGNATURE_KEY, TESSERA_VERSION);
}

bool safetensors_is_signed(const char *start) {
    static const char signature[] = "{\"" METADATA "\":{\"format\":\"pt\",\"" SIGNATURE_KEY "\"";
    _Static_assert(8 + sizeof signature <= SAFETENSORS_SIGNED_BYTES, "it is within reach");
    return memcmp(start + 8, signature, sizeof signature - 1) == 0;
}

FileForm file_form(FileShape shape, DType dtype) {
    assert(dtype <= DTYPE_F16);
    return (FileForm){type_names[dtype], (int)dtype_size(dtype), shape};
}

static json_t *entry_of(FileForm form) {
    return json_pack("{s:s, s:o}", "dtype", form.dtype, "shape", shape_to_json(form.shape));
}

json_t *safetensors_entry(FileShape shape, DType dtype) {
    return entry_of(file_form(shape, dtype));
}

void safetensors_add_entry(SafetensorsHeader *header, const char *name, const json_t *entry,
                           int64_t bytes) {
    if (!header->entries)
        header->entries = json_pack("{s:{s:s}}", METADATA, "format", "pt");
    json_int_t first = header->data_bytes, end = header->data_bytes += bytes;
    json_t *placed = json_deep_copy(entry);
    json_object_set_new(placed, "data_offsets", json_pack("[I, I]", first, end));
    json_object_set_new(header->entries, name, placed);
}

void safetensors_add(SafetensorsHeader *header, const char *name, FileForm form) {
    json_t *entry = entry_of(form);
    safetensors_add_entry(header, name, entry, file_form_bytes(form));
    json_decref(entry);
}

char *safetensors_finish(SafetensorsHeader *header, int64_t *bytes) {
    size_t length = json_dumpb(header->entries, NULL, 0, JSON_COMPACT);
    int64_t padded = round_up((int64_t)length, 8);
    char *text = NEW(char, 8 + padded);
    memcpy(text, &padded, 8);
    memset(text + 8, ' ', (size_t)padded);
    json_dumpb(header->entries, text + 8, length, JSON_COMPACT);
    json_decref(header->entries);
    header->entries = NULL;
    *bytes = 8 + padded;
    return text;
}
