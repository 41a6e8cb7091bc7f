#include "checkpoint/hf/import.h"

#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/hf/foreign.h"
#include "checkpoint/hf/hf_layout.h"
#include "models/config/encoder_config.h"
#include "models/config/family.h"

typedef struct {
    Import *import;
    const json_t *names;
    Quantization quantization;
    bool is_wrapped; /* the files have a text model within a larger one */
} Listing;

/* Published files have keys and values even for the layers that borrow theirs. */
static void ignore_unused_projections(const ModelConfig *config, json_t *names) {
    static const BlockTensor roles[] = {BLOCK_KEY, BLOCK_VALUE, BLOCK_KEY_NORM};
    const FamilyNames *family = config->family->names;
    for (int layer = 0; layer < config->layers; layer++)
        for (int i = 0; i < 2 * COUNT_OF(roles) && model_borrows_kv(config, layer); i++)
            json_object_set_new(names,
                                path_format("%s%s.%d.%s.%s", family->prefix, family->blocks, layer,
                                            family->block[roles[i / 2]], i % 2 ? "bias" : "weight")
                                    .text,
                                json_integer(IMPORT_IGNORED));
}

/* Each name that a file may use, as import_open_some() takes them. */
static json_t *names_of(const ModelConfig *config, const TensorTable *table) {
    const FamilyNames *family = config->family->names;
    size_t prefix = strlen(family->prefix);
    json_t *names = json_object();
    for (int i = 0; i < table->count; i += table->tensors[i].in_hf.parts)
        for (int slice = HF_WHOLE; slice < hf_slices(&table->tensors[i]); slice++) {
            Path name = hf_slice_name(&table->tensors[i], slice);
            json_t *number = json_integer(import_slice_number(table, i, slice));
            json_object_set_new(names, name.text, number);
            if (starts_with(name.text, family->prefix))
                json_object_set(names, name.text + prefix, number);
        }
    ignore_unused_projections(config, names);
    const char *heads[] = {hf_head_module(table), family->head};
    for (int i = 0; i < COUNT_OF(heads); i++)
        json_object_set_new(names, path_format("%s.weight", heads[i]).text,
                            json_integer(config->tied ? IMPORT_TIED_COPY : table->head));
    if (table->head_bias != NO_TENSOR)
        json_object_set_new(names, path_format("%s.bias", family->head).text,
                            json_integer(IMPORT_BIAS_COPY));
    return names;
}

static bool is_buffer(const FamilyNames *family, const char *name) {
    for (int i = 0; i < COUNT_OF(family->buffers) && family->buffers[i]; i++)
        if (path_has_suffix(name, family->buffers[i]))
            return true;
    return false;
}

/* Of a name that is not the model's. */
static bool is_carried(const Listing *listing, const char *name) {
    const FamilyNames *family = listing->import->config->family->names;
    for (int i = 0; i < COUNT_OF(family->carried) && family->carried[i]; i++)
        if (starts_with(name, family->carried[i]))
            return true;
    return listing->is_wrapped && !strstr(name, TEXT_MODULE) && !strstr(name, HEAD_MODULE);
}

static Status locate(const Listing *listing, const char *name, const Tensor *tensor, int slice,
                     StoredTensor *stored) {
    const WeightFiles *files = &listing->import->files;
    FileEntry entry = weight_files_find(files, name, "");
    FileShape shape = hf_shape(tensor, slice);
    *stored = (StoredTensor){.found = true, .place = entry.place};
    TRY(quantized_locate(files, &listing->quantization, name, &stored->quantized));
    if (!stored->quantized)
        return safetensors_check(entry.json, shape, &stored->dtype);
    if (tensor->in_hf.transposed && stored->quantized->format == QUANTIZED_PACKED)
        return fail(ERROR_INPUT, "it is packed, and compressed-tensors has no layout for a matrix "
                                 "that is stored transposed");
    if (tensor->in_hf.transposed && tensor->is_matrix &&
        quantized_is_turned_back(stored->quantized)) {
        shape.sizes[shape.count - 2] = hf_rows(tensor, slice);
        shape.sizes[shape.count - 1] = tensor->columns;
    }
    return file_shape_check(stored->quantized->shape, shape);
}

static Status add_known(const Listing *listing, const char *name, json_int_t number) {
    Import *import = listing->import;
    bool is_bias = number == IMPORT_BIAS_COPY, is_copy = is_bias || number == IMPORT_TIED_COPY;
    int index = is_bias   ? import->table->head_bias
                : is_copy ? EMBEDDING_TENSOR
                          : (int)(number % import->table->count),
        slice = is_copy ? HF_WHOLE : (int)(number / import->table->count) - 1;
    const Tensor *tensor = &import->table->tensors[index];
    StoredTensor *stored = is_bias   ? &import->bias_copy
                           : is_copy ? &import->tied_copy
                                     : &import->tensors[index];
    if (stored->found && (slice == HF_WHOLE) == (stored->slices != NULL))
        return fail(ERROR_INPUT, "the weights have these experts both fused and apart");
    if (slice != HF_WHOLE) {
        if (!stored->found)
            *stored = (StoredTensor){.found = true, .slices = NEW(StoredTensor, hf_slices(tensor))};
        stored = &stored->slices[slice];
    }
    if (stored->found)
        return fail(ERROR_INPUT, "it is also in %s", import->files.files[stored->place.file].path);
    for (int part = 0; part < tensor->in_hf.parts; part++)
        TRY(locate(listing, name, tensor, slice, &stored[part]));
    return OK;
}

/* A bare encoder's pooler takes the prefix, which the rest of an export has. */
static Status add_carried(const Listing *listing, const char *name) {
    Import *import = listing->import;
    TRY(carried_add(&import->carried, &import->files, &listing->quantization, name));
    if (model_is_encoder(import->config) && starts_with(name, BARE_POOLER)) {
        CarriedTensor *added = &import->carried.tensors[import->carried.count - 1];
        free(added->name);
        added->name = memory_format("%s%s", import->table->prefix, name);
    }
    return OK;
}

static Status add_tensor(const Listing *listing, const char *name) {
    Import *import = listing->import;
    const Family *family = import->config->family;
    if (quantized_is_companion(&import->files, &listing->quantization, name))
        return OK;
    Path plain = quantized_plain_name(&listing->quantization, name);
    const json_t *known =
        json_object_get(listing->names, hf_name_in_memory(import->table, plain.text).text);
    if (known)
        return json_integer_value(known) == IMPORT_IGNORED
                   ? OK
                   : add_known(listing, name, json_integer_value(known));
    if (is_carried(listing, name))
        return add_carried(listing, name);
    return is_buffer(family->names, name)
               ? OK
               : fail(ERROR_INPUT,
                      "the %s that config.json describes has no such tensor; give the weights and "
                      "the config.json of one language model, with its quantization_config if it "
                      "has one",
                      model_architecture(import->config));
}

/* Of two tied tensors, some writers keep the head's. */
static void fall_back_on_copy(StoredTensor *stored, StoredTensor *copy) {
    if (stored->found)
        return;
    *stored = *copy;
    *copy = (StoredTensor){0};
}

static Status add_tensors(Listing *listing) {
    Import *import = listing->import;
    WeightFiles *files = &import->files;
    const char *name;
    json_t *entry;
    json_object_foreach(files->tensors, name, entry) {
        listing->is_wrapped |= import->table->wrappable && strstr(name, TEXT_MODULE);
    }
    json_object_foreach(files->tensors, name, entry) {
        Status status = add_tensor(listing, name);
        if (status != OK)
            return error_context(status, "%s: %.200s",
                                 files->files[weight_files_find(files, name, "").place.file].path,
                                 name);
    }
    weight_files_forget_names(files);
    fall_back_on_copy(&import->tensors[EMBEDDING_TENSOR], &import->tied_copy);
    if (import->bias_copy.found)
        fall_back_on_copy(&import->tensors[import->table->head_bias], &import->bias_copy);
    return OK;
}

static Status add_files(WeightFiles *files, const char *folder) {
    if (path_exists(path_join(folder, SAFETENSORS_NAME).text))
        return weight_files_add(files, path_join(folder, SAFETENSORS_NAME).text);
    if (path_exists(path_join(folder, SAFETENSORS_INDEX_NAME).text))
        return weight_files_add_indexed(files, folder);
    TRY(foreign_check_folder(folder));
    return fail(ERROR_INPUT,
                "%s has no " SAFETENSORS_NAME "; for fresh weights give its config.json", folder);
}

Status import_find(const char *folder, const char *name, bool *found) {
    WeightFiles files = {0};
    Status status = add_files(&files, folder);
    *found = status == OK && weight_files_find(&files, name, "").json;
    weight_files_close(&files);
    return status;
}

static Status read_quantization(const char *folder, Quantization *quantization) {
    Path path = path_join(folder, "config.json");
    json_t *config;
    if (!path_exists(path.text))
        return OK;
    TRY(json_read(path.text, &config));
    Status status = quantization_take(config, quantization);
    json_decref(config);
    return error_context(status, "%s", path.text);
}

Status import_open_some(const char *path, const json_t *names, const ModelConfig *config,
                        const TensorTable *table, Import *import) {
    *import =
        (Import){.config = config, .table = table, .tensors = NEW(StoredTensor, table->count)};
    TRY(weight_files_add(&import->files, path));
    return add_tensors(&(Listing){.import = import, .names = names});
}

/* A bare encoder has a pooler, so that alone does not make a next-sentence head. */
static void find_lacking_heads(Import *import) {
    const TensorTable *table = import->table;
    bool has[HEAD_KINDS] = {0};
    for (int i = 0; i < table->count; i++)
        has[table->tensors[i].head] |=
            import->tensors[i].found && !starts_with(table->tensors[i].name, table->prefix);
    for (int i = 0; i < table->count; i++)
        import->lacks[table->tensors[i].head] =
            table->tensors[i].head != HEAD_NONE && !has[table->tensors[i].head];
}

static Status check_found(const Import *import, int index) {
    const TensorTable *table = import->table;
    const Tensor *tensor = &table->tensors[index];
    const StoredTensor *stored = &import->tensors[index];
    int slice = stored->slices || (!stored->found && hf_is_published_apart(tensor)) ? 0 : HF_WHOLE;
    while (stored->slices && slice < hf_slices(tensor) && stored->slices[slice].found)
        slice++;
    if (stored->slices ? slice == hf_slices(tensor) : stored->found || import_lacks(import, index))
        return OK;
    return fail(ERROR_INPUT, "the weights lack %s%s",
                hf_name_in_files(table, hf_slice_name(tensor, slice).text).text,
                index > 0 && index == table->head
                    ? "; if it is the embedding, set tie_word_embeddings to true"
                    : "");
}

/* The forward pass rounds the inputs of all the compressible tensors, or of none. A scheme's
 * activations are those of the matrices that it has packed, but transformers leaves experts' out.
 */
static Status check_rounds_inputs(const Import *import, int index) {
    const Tensor *tensor = &import->table->tensors[index];
    const StoredTensor *stored = &import->tensors[index];
    bool wanted = is_compressible(import->table, tensor);
    if (wanted && tensor->stack)
        return fail(ERROR_INPUT, "its input_activations are not supported in a model with experts, "
                                 "whose inputs transformers does not quantise");
    bool packed = stored->quantized && stored->quantized->format == QUANTIZED_PACKED;
    if (packed == wanted)
        return OK;
    return fail(ERROR_INPUT,
                "its input_activations %s %s, and are supported only for exactly the blocks' "
                "matrices without the routers",
                packed ? "cover" : "leave out", hf_name(tensor).text);
}

Status import_open(const char *folder, const ModelConfig *config, const TensorTable *table,
                   Import *import) {
    *import =
        (Import){.config = config, .table = table, .tensors = NEW(StoredTensor, table->count)};
    Listing listing = {.import = import};
    TRY(add_files(&import->files, folder));
    TRY(read_quantization(folder, &listing.quantization));
    json_t *names = names_of(config, table);
    listing.names = names;
    Status status = add_tensors(&listing);
    json_decref(names);
    TRY(status);
    find_lacking_heads(import);
    for (int i = 0; i < table->count; i++)
        TRY(error_context(check_found(import, i), "%s", folder));
    for (int i = 0; listing.quantization.packed.activation_bits && i < table->count; i++)
        TRY(error_context(check_rounds_inputs(import, i), "%s", folder));
    return OK;
}

void import_close(Import *import) {
    carried_free(&import->carried);
    weight_files_close(&import->files);
    for (int i = 0; import->tensors && i < import->table->count; i++) {
        StoredTensor *stored = &import->tensors[i];
        for (int slice = 0; stored->slices && slice < hf_slices(&import->table->tensors[i]);
             slice++)
            free(stored->slices[slice].quantized);
        free(stored->slices);
        free(stored->quantized);
    }
    free(import->tied_copy.quantized);
    free(import->bias_copy.quantized);
    free(import->tensors);
    *import = (Import){0};
}
