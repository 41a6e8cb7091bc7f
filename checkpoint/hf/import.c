#include "checkpoint/hf/import.h"

#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/hf/foreign.h"
#include "checkpoint/hf/hf_layout.h"
#include "models/config/family.h"

enum { READ_ELEMENTS = 1 << 14, TIED_COPY = -1 };

/* Each name that a file may use, with the index of its first part. */
static json_t *names_of(const Import *import) {
    const FamilyNames *family = import->config->family->names;
    size_t prefix = strlen(family->prefix);
    json_t *names = json_object();
    for (int i = 0; i < import->table->count; i += import->table->tensors[i].in_hf.parts) {
        Path name = hf_name(&import->table->tensors[i]);
        json_object_set_new(names, name.text, json_integer(i));
        if (strncmp(name.text, family->prefix, prefix) == 0)
            json_object_set_new(names, name.text + prefix, json_integer(i));
    }
    /* Whatever a family's files call the head, this is its name inside transformers 5. */
    const char *heads[] = {"lm_head", family->head};
    for (int i = 0; i < COUNT_OF(heads); i++)
        json_object_set_new(names, path_format("%s.weight", heads[i]).text,
                            json_integer(import->config->tied ? TIED_COPY : import->table->head));
    return names;
}

static bool is_buffer(const FamilyNames *family, const char *name) {
    for (int i = 0; i < COUNT_OF(family->buffers) && family->buffers[i]; i++)
        if (path_has_suffix(name, family->buffers[i]))
            return true;
    return false;
}

static Status add_tensor(Import *import, const json_t *known, const json_t *entry, int64_t start) {
    if (!known)
        return fail(ERROR_INPUT,
                    "the %s that config.json describes has no such tensor; give the weights and "
                    "the config.json of one unquantised language model",
                    import->config->family->architecture);
    int index = (int)json_integer_value(known);
    const Tensor *tensor = &import->table->tensors[index == TIED_COPY ? EMBEDDING_TENSOR : index];
    StoredTensor *stored = index == TIED_COPY ? &import->tied_copy : &import->tensors[index];
    if (stored->found)
        return fail(ERROR_INPUT, "it is also in %s", import->files[stored->file].path);
    TRY(safetensors_locate(entry, hf_shape(tensor), &stored->dtype, &stored->offset));
    stored->offset += start;
    stored->file = import->file_count - 1;
    stored->found = true;
    for (int part = 1; part < tensor->in_hf.parts; part++)
        stored[part] = *stored;
    return OK;
}

static Status add_file(Import *import, const json_t *names, const char *path) {
    File file;
    TRY(file_open(path, &file));
    APPEND(import->files, import->file_count) = file;
    json_t *entries = NULL, *entry;
    int64_t start = 0;
    const char *name;
    Status status = safetensors_read_header(&file, &entries, &start);
    json_object_foreach(entries, name, entry) {
        if (status == OK && !is_buffer(import->config->family->names, name))
            status = error_context(add_tensor(import, json_object_get(names, name), entry, start),
                                   "%.200s", name);
    }
    json_decref(entries);
    return error_context(status, "%s", path);
}

static Status add_indexed_files(Import *import, const json_t *names, const char *folder) {
    Path path = path_join(folder, SAFETENSORS_INDEX_NAME);
    json_t *index, *entry;
    TRY(json_read(path.text, &index));
    json_t *map = json_object_get(index, "weight_map"), *seen = json_object();
    const char *tensor;
    Status status =
        json_object_size(map) ? OK : fail(ERROR_INPUT, "%s has no weight_map", path.text);
    json_object_foreach(map, tensor, entry) {
        const char *name = json_string_value(entry);
        if (!name || strchr(name, '/'))
            TRY_OR_DONE(fail(ERROR_INPUT, "%s: the file of %.200s is not a name in this folder",
                             path.text, tensor));
        if (json_object_get(seen, name))
            continue;
        json_object_set_new(seen, name, json_true());
        if (!path_exists(path_join(folder, name).text))
            TRY_OR_DONE(fail(ERROR_INPUT, "%s lists %.200s, which is missing; download or copy it",
                             path.text, name));
        TRY_OR_DONE(add_file(import, names, path_join(folder, name).text));
    }
done:
    json_decref(seen);
    json_decref(index);
    return status;
}

static Status add_files(Import *import, const json_t *names, const char *folder) {
    if (path_exists(path_join(folder, SAFETENSORS_NAME).text))
        return add_file(import, names, path_join(folder, SAFETENSORS_NAME).text);
    if (path_exists(path_join(folder, SAFETENSORS_INDEX_NAME).text))
        return add_indexed_files(import, names, folder);
    TRY(foreign_check_folder(folder));
    return fail(ERROR_INPUT,
                "%s has no " SAFETENSORS_NAME "; for fresh weights give its config.json", folder);
}

Status import_open(const char *folder, const ModelConfig *config, const TensorTable *table,
                   Import *import) {
    *import =
        (Import){.config = config, .table = table, .tensors = NEW(StoredTensor, table->count)};
    json_t *names = names_of(import);
    Status status = add_files(import, names, folder);
    json_decref(names);
    TRY(status);
    /* Of two tied tensors, some writers keep the head. */
    if (!import->tensors[EMBEDDING_TENSOR].found) {
        import->tensors[EMBEDDING_TENSOR] = import->tied_copy;
        import->tied_copy.found = false;
    }
    for (int i = 0; i < table->count; i++)
        if (!import->tensors[i].found)
            return fail(ERROR_INPUT, "%s: the weights lack %s%s", folder,
                        hf_name(&table->tensors[i]).text,
                        i > 0 && i == table->head
                            ? "; if it is the embedding, set tie_word_embeddings to true"
                            : "");
    return OK;
}

void import_close(Import *import) {
    for (int i = 0; i < import->file_count; i++)
        file_close(&import->files[i]);
    free(import->files);
    free(import->tensors);
    *import = (Import){0};
}

/* At most READ_ELEMENTS. */
static Status read_values(const Import *import, const StoredTensor *stored, int64_t position,
                          int64_t count, float *values) {
    char raw[4 * READ_ELEMENTS];
    int64_t size = dtype_size(stored->dtype);
    TRY(file_read(&import->files[stored->file], stored->offset + position * size, raw,
                  count * size));
    dtype_to_floats(values, stored->dtype, raw, count);
    return OK;
}

static Status check_tied_copy(const Import *import, int64_t position, int64_t count,
                              const float *values) {
    float copy[READ_ELEMENTS];
    TRY(read_values(import, &import->tied_copy, position, count, copy));
    if (memcmp((const void *)copy, (const void *)values, (size_t)count * sizeof *copy) == 0)
        return OK;
    return fail(ERROR_INPUT,
                "%s: %s.weight differs from the embedding that it is tied to; set "
                "tie_word_embeddings to false",
                import->files[import->tied_copy.file].path, import->config->family->names->head);
}

static Status read_rows(const Import *import, int index, const Region *region, float *values) {
    const Tensor *tensor = &import->table->tensors[index];
    int64_t columns = tensor->columns, run = tensor->in_hf.run * columns;
    for (int64_t done = 0, count; done < region->count; done += count) {
        Stretch stretch = region_stretch(region, columns, done);
        count = min64(min64(stretch.count, READ_ELEMENTS), run - stretch.position % run);
        int64_t position =
            hf_row(tensor, stretch.position / columns) * columns + stretch.position % columns;
        TRY(read_values(import, &import->tensors[index], position, count, values + done));
        if (index == EMBEDDING_TENSOR && import->tied_copy.found)
            TRY(check_tied_copy(import, position, count, values + done));
    }
    return OK;
}

/* In a transposed tensor it is a column that is contiguous. Rows and columns count in the box. */
static Status read_columns(const Import *import, int index, const Region *region, float *values) {
    const Tensor *tensor = &import->table->tensors[index];
    const Box *box = &region->box;
    int64_t run = tensor->in_hf.run;
    float read[READ_ELEMENTS];
    for (int64_t column = 0; column < box->columns; column++) {
        int64_t row = divide_up(region->first - column, box->columns),
                end = divide_up(region->first + region->count - column, box->columns);
        for (int64_t count; row < end; row += count) {
            count = min64(min64(end - row, READ_ELEMENTS), run - (box->row + row) % run);
            TRY(read_values(import, &import->tensors[index],
                            (box->column + column) * hf_rows(tensor) +
                                hf_row(tensor, box->row + row),
                            count, read));
            for (int64_t i = 0; i < count; i++)
                values[(row + i) * box->columns + column - region->first] = read[i];
        }
    }
    return OK;
}

Status import_read(const Import *import, int tensor, const Region *region, float *values) {
    return import->table->tensors[tensor].in_hf.transposed
               ? read_columns(import, tensor, region, values)
               : read_rows(import, tensor, region, values);
}
