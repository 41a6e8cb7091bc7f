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

/* Gives the entries by name, without the metadata, and where their data starts. It has checked that
 * they cover the rest of the file exactly. */
Status safetensors_read_header(const File *file, json_t **entries, int64_t *start);
/* Checks that an entry is of a floating type and of this shape. `offset` counts from the start. */
Status safetensors_locate(const json_t *entry, FileShape shape, DType *dtype, int64_t *offset);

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

void safetensors_add(SafetensorsHeader *header, const char *name, FileShape shape, DType dtype);
/* All that comes before the data, which it aligns. The caller frees it; the entries are released.
 */
char *safetensors_finish(SafetensorsHeader *header, int64_t *bytes);
