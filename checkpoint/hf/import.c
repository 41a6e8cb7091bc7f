#include "checkpoint/hf/import.h"

#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/hf/foreign.h"
#include "checkpoint/hf/hf_layout.h"
#include "models/config/family.h"

enum { READ_ELEMENTS = 1 << 14 };

/* A file's entries, and where their data starts. */
typedef struct {
    json_t *entries;
    int64_t start;
} Header;

/* The parts of a quantised tensor may lie in several files, so all headers are read first. */
typedef struct {
    Import *import;
    Header *headers; /* by file */
    int count;
    BnbIndex bnb;
} Listing;

/* Each name that a file may use, as import_open_some() takes them. A slice's number, from 1, is
 * added in multiples of the table's size. */
static json_t *names_of(const ModelConfig *config, const TensorTable *table) {
    const FamilyNames *family = config->family->names;
    size_t prefix = strlen(family->prefix);
    json_t *names = json_object();
    for (int i = 0; i < table->count; i += table->tensors[i].in_hf.parts)
        for (int slice = HF_WHOLE; slice < hf_slices(&table->tensors[i]); slice++) {
            Path name = hf_slice_name(&table->tensors[i], slice);
            json_t *number = json_integer(i + (slice + 1) * (json_int_t)table->count);
            json_object_set_new(names, name.text, number);
            if (strncmp(name.text, family->prefix, prefix) == 0)
                json_object_set(names, name.text + prefix, number);
        }
    const char *heads[] = {HEAD_MODULE, family->head};
    for (int i = 0; i < COUNT_OF(heads); i++)
        json_object_set_new(names, path_format("%s.weight", heads[i]).text,
                            json_integer(config->tied ? IMPORT_TIED_COPY : table->head));
    return names;
}

static bool is_buffer(const FamilyNames *family, const char *name) {
    for (int i = 0; i < COUNT_OF(family->buffers) && family->buffers[i]; i++)
        if (path_has_suffix(name, family->buffers[i]))
            return true;
    return false;
}

/* bitsandbytes has turned a transposed matrix back. */
static Status locate_quantized(const Listing *listing, const char *name, const Tensor *tensor,
                               int slice, StoredTensor *stored) {
    BnbTensor found;
    int64_t rows = hf_rows(tensor, slice);
    if (tensor->in_hf.stack && slice == HF_WHOLE)
        return fail(ERROR_INPUT, "a fused stack of experts cannot be read in NF4");
    TRY(bnb_locate(&listing->bnb, listing->import->files, name, &found));
    if (found.rows != rows || found.columns != tensor->columns)
        return fail(ERROR_INPUT,
                    "its shape is [%lld, %lld], and the configuration makes it [%lld, %lld]",
                    (long long)found.rows, (long long)found.columns, (long long)rows,
                    (long long)tensor->columns);
    for (int part = 0; part < tensor->in_hf.parts; part++)
        *(stored[part].quantized = NEW(BnbTensor, 1)) = found;
    return OK;
}

static Status add_tensor(const Listing *listing, const json_t *known, int file, const char *name) {
    Import *import = listing->import;
    if (!known)
        return fail(ERROR_INPUT,
                    "the %s that config.json describes has no such tensor; give the weights and "
                    "the config.json of one language model, unquantised or in NF4",
                    import->config->family->architecture);
    json_int_t number = json_integer_value(known), count = import->table->count;
    if (number == IMPORT_IGNORED)
        return OK;
    bool is_copy = number == IMPORT_TIED_COPY;
    int index = is_copy ? EMBEDDING_TENSOR : (int)(number % count),
        slice = is_copy ? HF_WHOLE : (int)(number / count) - 1;
    const Tensor *tensor = &import->table->tensors[index];
    StoredTensor *stored = is_copy ? &import->tied_copy : &import->tensors[index];
    if (stored->found && (slice == HF_WHOLE) == (stored->slices != NULL))
        return fail(ERROR_INPUT, "the weights have these experts both fused and apart");
    if (slice != HF_WHOLE) {
        if (!stored->found)
            *stored = (StoredTensor){.found = true, .slices = NEW(StoredTensor, hf_slices(tensor))};
        stored = &stored->slices[slice];
    }
    if (stored->found)
        return fail(ERROR_INPUT, "it is also in %s", import->files[stored->file].path);
    const Header *header = &listing->headers[file];
    StoredTensor place = {.found = true, .file = file};
    bool quantized = bnb_is_quantized(&listing->bnb, name);
    if (!quantized)
        TRY(safetensors_locate(json_object_get(header->entries, name), hf_shape(tensor, slice),
                               &place.dtype, &place.offset));
    place.offset += header->start;
    for (int part = 0; part < tensor->in_hf.parts; part++)
        stored[part] = place;
    return quantized ? locate_quantized(listing, name, tensor, slice, stored) : OK;
}

static Status add_tensors(const Listing *listing, const json_t *names) {
    const Import *import = listing->import;
    for (int file = 0; file < listing->count; file++) {
        const char *name;
        json_t *entry;
        json_object_foreach(listing->headers[file].entries, name, entry) {
            if (!is_buffer(import->config->family->names, name) &&
                !bnb_is_companion(&listing->bnb, name))
                TRY(error_context(
                    add_tensor(listing,
                               json_object_get(names, hf_name_in_memory(import->table, name).text),
                               file, name),
                    "%s: %.200s", import->files[file].path, name));
        }
    }
    return OK;
}

static Status add_file(Listing *listing, const char *path) {
    File file;
    Header header;
    TRY(file_open(path, &file));
    APPEND(listing->import->files, listing->import->file_count) = file;
    TRY(error_context(safetensors_read_header(&file, &header.entries, &header.start), "%s", path));
    APPEND(listing->headers, listing->count) = header;
    return error_context(
        bnb_index_add(&listing->bnb, header.entries, listing->count - 1, header.start), "%s", path);
}

static Status add_indexed_files(Listing *listing, const char *folder) {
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
        TRY_OR_DONE(add_file(listing, path_join(folder, name).text));
    }
done:
    json_decref(seen);
    json_decref(index);
    return status;
}

static Status add_files(Listing *listing, const char *folder) {
    if (path_exists(path_join(folder, SAFETENSORS_NAME).text))
        return add_file(listing, path_join(folder, SAFETENSORS_NAME).text);
    if (path_exists(path_join(folder, SAFETENSORS_INDEX_NAME).text))
        return add_indexed_files(listing, folder);
    TRY(foreign_check_folder(folder));
    return fail(ERROR_INPUT,
                "%s has no " SAFETENSORS_NAME "; for fresh weights give its config.json", folder);
}

/* `list` adds the files at `path`. */
static Status open_listed(Status (*list)(Listing *, const char *), const char *path,
                          const json_t *names, Import *import) {
    import->tensors = NEW(StoredTensor, import->table->count);
    Listing listing = {.import = import};
    Status status = list(&listing, path);
    if (status == OK)
        status = add_tensors(&listing, names);
    for (int i = 0; i < listing.count; i++)
        json_decref(listing.headers[i].entries);
    free(listing.headers);
    bnb_index_free(&listing.bnb);
    /* Of two tied tensors, some writers keep the head. */
    if (!import->tensors[EMBEDDING_TENSOR].found) {
        import->tensors[EMBEDDING_TENSOR] = import->tied_copy;
        import->tied_copy = (StoredTensor){0};
    }
    return status;
}

Status import_open_some(const char *path, const json_t *names, const ModelConfig *config,
                        const TensorTable *table, Import *import) {
    *import = (Import){.config = config, .table = table};
    return open_listed(add_file, path, names, import);
}

static Status check_found(const Import *import, int index) {
    const TensorTable *table = import->table;
    const Tensor *tensor = &table->tensors[index];
    const StoredTensor *stored = &import->tensors[index];
    int slice = stored->slices || (!stored->found && hf_is_published_apart(tensor)) ? 0 : HF_WHOLE;
    while (stored->slices && slice < hf_slices(tensor) && stored->slices[slice].found)
        slice++;
    if (stored->slices ? slice == hf_slices(tensor) : stored->found)
        return OK;
    return fail(ERROR_INPUT, "the weights lack %s%s",
                hf_name_in_files(table, hf_slice_name(tensor, slice).text).text,
                index > 0 && index == table->head
                    ? "; if it is the embedding, set tie_word_embeddings to true"
                    : "");
}

Status import_open(const char *folder, const ModelConfig *config, const TensorTable *table,
                   Import *import) {
    *import = (Import){.config = config, .table = table};
    json_t *names = names_of(config, table);
    Status status = open_listed(add_files, folder, names, import);
    json_decref(names);
    TRY(status);
    for (int i = 0; i < table->count; i++)
        TRY(error_context(check_found(import, i), "%s", folder));
    return OK;
}

void import_close(Import *import) {
    for (int i = 0; i < import->file_count; i++)
        file_close(&import->files[i]);
    free(import->files);
    for (int i = 0; import->tensors && i < import->table->count; i++) {
        StoredTensor *stored = &import->tensors[i];
        for (int slice = 0; stored->slices && slice < hf_slices(&import->table->tensors[i]);
             slice++)
            free(stored->slices[slice].quantized);
        free(stored->slices);
        free(stored->quantized);
    }
    free(import->tied_copy.quantized);
    free(import->tensors);
    *import = (Import){0};
}

/* At most READ_ELEMENTS. */
static Status read_values(const Import *import, const StoredTensor *stored, int64_t position,
                          int64_t count, float *values) {
    if (stored->quantized)
        return bnb_read(import->files, stored->quantized, position, count, values);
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

/* Of a region within one slice, if the tensor is in slices. */
static Status read_rows(const Import *import, int index, const StoredTensor *stored,
                        const Region *region, float *values) {
    const Tensor *tensor = &import->table->tensors[index];
    int64_t columns = tensor->columns, rows = hf_rows(tensor, HF_WHOLE);
    for (int64_t done = 0, count; done < region->count; done += count) {
        Stretch stretch = region_stretch(region, columns, done);
        int64_t row = stretch.position / columns, column = stretch.position % columns;
        HfRun run = hf_run(tensor, row);
        int64_t stored_row =
            import->tensors[index].slices ? row % tensor->in_hf.run : run.matrix * rows + run.row;
        int64_t position = stored_row * columns + column;
        count = min64(min64(stretch.count, READ_ELEMENTS),
                      (run.step == 1 ? run.count : 1) * columns - column);
        TRY(read_values(import, stored, position, count, values + done));
        if (index == EMBEDDING_TENSOR && import->tied_copy.found)
            TRY(check_tied_copy(import, position, count, values + done));
    }
    return OK;
}

/* In a transposed tensor it is a column that is contiguous. Rows and columns count in the box. */
static Status read_columns(const Import *import, int index, const StoredTensor *stored,
                           const Region *region, float *values) {
    const Tensor *tensor = &import->table->tensors[index];
    const Box *box = &region->box;
    int64_t rows = hf_rows(tensor, HF_WHOLE);
    float read[READ_ELEMENTS];
    for (int64_t column = 0; column < box->columns; column++) {
        int64_t row = divide_up(region->first - column, box->columns),
                end = divide_up(region->first + region->count - column, box->columns);
        for (int64_t count; row < end; row += count) {
            HfRun run = hf_run(tensor, box->row + row);
            count = min64(min64(end - row, READ_ELEMENTS / run.step), run.count);
            TRY(read_values(import, stored,
                            (run.matrix * tensor->columns + box->column + column) * rows + run.row,
                            (count - 1) * run.step + 1, read));
            for (int64_t i = 0; i < count; i++)
                values[(row + i) * box->columns + column - region->first] = read[i * run.step];
        }
    }
    return OK;
}

static Status read_stored(const Import *import, int index, const StoredTensor *stored,
                          const Region *region, float *values) {
    Status status = import->table->tensors[index].in_hf.transposed && !stored->quantized
                        ? read_columns(import, index, stored, region, values)
                        : read_rows(import, index, stored, region, values);
    for (int file = 0; file < import->file_count; file++)
        if (file == stored->file || stored->quantized) /* whose parts may be in any file */
            TRY(file_check_unchanged(&import->files[file]));
    return status;
}

Status import_read(const Import *import, int tensor, const Region *region, float *values) {
    const StoredTensor *stored = &import->tensors[tensor];
    if (!stored->slices)
        return read_stored(import, tensor, stored, region, values);
    const Box *box = &region->box;
    int64_t rows = import->table->tensors[tensor].in_hf.run, end = region->first + region->count;
    for (Region part = *region; part.first < end; part.first += part.count) {
        int64_t slice = (box->row + part.first / box->columns) / rows;
        part.count = min64(end, ((slice + 1) * rows - box->row) * box->columns) - part.first;
        TRY(read_stored(import, tensor, &stored->slices[slice], &part,
                        values + (part.first - region->first)));
    }
    return OK;
}
