/* The safetensors format: a 64-bit length, that much JSON, then the data, which may be unaligned.
 */
#pragma once

#include "base/dtype.h"
#include "base/file.h"
#include "base/json.h"

#define SAFETENSORS_NAME "model.safetensors"
#define SAFETENSORS_INDEX_NAME "model.safetensors.index.json"
#define SAFETENSORS_PART_NAME "model-%05d-of-%05d.safetensors"
/* A PEFT adapter's folder has these two. */
#define ADAPTER_CONFIG_NAME "adapter_config.json"
#define ADAPTER_WEIGHTS_NAME "adapter_model.safetensors"

typedef struct {
    int count;
    int64_t sizes[4];
} FileShape;

int64_t file_shape_elements(FileShape shape);
/* Refuses a shape that is not the one wanted, naming both. */
Status file_shape_check(FileShape shape, FileShape wanted);

/* How a file holds a tensor, which may be of integers. */
typedef struct {
    const char *dtype; /* as safetensors names it */
    int element_bytes;
    FileShape shape;
} FileForm;

FileForm file_form(FileShape shape, DType dtype);

static inline int64_t file_form_bytes(FileForm form) {
    return file_shape_elements(form.shape) * form.element_bytes;
}

/* Gives the entries by name, without the metadata, and where their data starts. It has checked that
 * they cover the rest of the file exactly. */
Status safetensors_read_header(const File *file, json_t **entries, int64_t *start);
/* An entry's shape, unless it has a size of 0 or is far beyond any real tensor's. */
Status safetensors_shape(const json_t *entry, FileShape *shape);
Status safetensors_check_shape(const json_t *entry, FileShape shape);
/* Checks that an entry of any type has the bytes that its shape takes, and gives those of one
 * element, or 1 if it takes less. */
Status safetensors_check_any(const json_t *entry, int *element_bytes);
/* Checks that an entry is of a floating type and of this shape. */
Status safetensors_check(const json_t *entry, FileShape shape, DType *dtype);

/* A header being made. Zeroed, it has no entries. */
typedef struct {
    json_t *entries;
    int64_t data_bytes;
} SafetensorsHeader;

/* Says in the metadata that Tessera wrote the file. It comes before any tensor. */
void safetensors_sign(SafetensorsHeader *header);
/* Of the first SAFETENSORS_SIGNED_BYTES of a file, or all of a shorter one and then zeros. */
enum { SAFETENSORS_SIGNED_BYTES = 128 };
bool safetensors_is_signed(const char *start);

/* An entry's "dtype" and "shape". */
json_t *safetensors_entry(FileShape shape, DType dtype);
void safetensors_add_entry(SafetensorsHeader *header, const char *name, const json_t *entry,
                           int64_t bytes);
void safetensors_add(SafetensorsHeader *header, const char *name, FileForm form);
/* All that comes before the data, which it aligns. The caller frees it; the entries are released.
 */
char *safetensors_finish(SafetensorsHeader *header, int64_t *bytes);
