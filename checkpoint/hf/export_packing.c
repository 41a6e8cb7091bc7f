#include "checkpoint/hf/export_packing.h"

#include <ctype.h>

#include "checkpoint/hf/hf_layout.h"
#include "checkpoint/safetensors/packed_config.h"
#include "models/config/family.h"

#define EXPORT_PLAIN "export it as a plain model, which holds the same values"

static Status check_tensor(const char *family, const Tensor *tensor,
                           const Compression *compression) {
    if (tensor->stack && !hf_slices(tensor))
        return fail(ERROR_INPUT,
                    "transformers loads the experts of %s only as one tensor, which "
                    "compressed-tensors does not pack; " EXPORT_PLAIN,
                    family);
    if (tensor->in_hf.transposed)
        return fail(ERROR_INPUT,
                    "the matrices of %s are Conv1D modules, which compressed-tensors does not "
                    "pack; " EXPORT_PLAIN,
                    family);
    if (tensor->stack && compression->activation_bits)
        return fail(ERROR_INPUT, "transformers does not quantise the inputs of experts, so with "
                                 "--quantize-activations it would compute another model than was "
                                 "trained; " EXPORT_PLAIN);
    return OK;
}

Status export_check_packable(const ModelConfig *config, const TensorTable *table,
                             const Compression *compression) {
    if (!compression->weight_bits)
        return fail(ERROR_INPUT,
                    "its weights are not quantised; train with --quantize-weights 4 or 8");
    if (!packed_has_bits(compression->weight_bits))
        return fail(ERROR_INPUT,
                    "its weights have %d bits, and only 4 or 8 are packed; " EXPORT_PLAIN,
                    compression->weight_bits);
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        if (is_compressible(table, tensor))
            TRY(check_tensor(config->family->name, tensor, compression));
    return OK;
}

/* vLLM takes 8-bit weights with 8-bit activations only as bytes, and compressed-tensors writes them
 * so. The size is the same. */
PackedScheme export_packed_scheme(const Compression *compression) {
    const bool in_bytes = compression->weight_bits == 8 && compression->activation_bits == 8;
    return (PackedScheme){.layout = in_bytes ? PACKED_IN_BYTES : PACKED_IN_WORDS,
                          .bits = compression->weight_bits,
                          .group = compression->group,
                          .activation_bits = compression->activation_bits};
}

bool export_packed_suits_vllm(const PackedScheme *scheme) {
    return !scheme->activation_bits || (scheme->layout == PACKED_IN_BYTES && !scheme->group);
}

/* As a regular expression that matches it alone. */
static Path escaped(const char *name, size_t length) {
    Path pattern = {""};
    for (size_t i = 0, at = 0; i < length && at + 2 < sizeof pattern.text; i++) {
        if (ispunct((unsigned char)name[i]) && name[i] != '_')
            pattern.text[at++] = '\\';
        pattern.text[at++] = name[i];
    }
    return pattern;
}

static void add_pattern(json_t *ignore, Path pattern) {
    json_t *entry = json_text(pattern.text);
    if (!json_lists(ignore, entry))
        json_array_append(ignore, entry);
    json_decref(entry);
}

/* What comes before a module's own name depends on the program and the class that load it. */
static void ignore_ending(json_t *ignore, const char *name, size_t length) {
    add_pattern(ignore, path_format("re:(.*\\.)?%s$", escaped(name, length).text));
}

static const char *without_prefix(const TensorTable *table, const char *name) {
    return starts_with(name, table->prefix) ? name + strlen(table->prefix) : name;
}

/* transformers goes by a router's name in memory, and vLLM by that in the files. */
static void ignore_router(json_t *ignore, const ExportedModel *model, const Tensor *router) {
    Path in_memory = path_format(".%s", model->config->family->names->block[router->role]),
         in_files = hf_name_in_files(model->table, in_memory.text);
    ignore_ending(ignore, in_memory.text + 1, strlen(in_memory.text + 1));
    ignore_ending(ignore, in_files.text + 1, strlen(in_files.text + 1));
}

/* All of the tower, head or further layer that the tensor lies in, since the names within a tower
 * change as it is loaded. */
static void ignore_carried(json_t *ignore, const TensorTable *table, const char *tensor) {
    const char *name = without_prefix(table, tensor);
    size_t length = strcspn(name, ".");
    if (name[length] && isdigit((unsigned char)name[length + 1]))
        length += 1 + strcspn(name + length + 1, ".");
    add_pattern(ignore,
                path_format("re:(%s)?%s(\\.|$)", escaped(table->prefix, strlen(table->prefix)).text,
                            escaped(name, length).text));
}

json_t *export_packed_config(const ExportedModel *model) {
    const TensorTable *table = model->table;
    json_t *ignore = json_array();
    ignore_ending(ignore, hf_head_module(table), strlen(hf_head_module(table)));
    ignore_ending(ignore, table->head_module, strlen(table->head_module));
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        const char *name = without_prefix(table, tensor->name);
        if (tensor->is_matrix && tensor->routes)
            ignore_router(ignore, model, tensor);
        else if (tensor->is_matrix && tensor->unit == head_unit(table))
            ignore_ending(ignore, name,
                          (size_t)(tensor->name + tensor_module_length(tensor) - name));
    }
    for (int i = 0; model->carried && i < model->carried->count; i++)
        ignore_carried(ignore, table, model->carried->tensors[i].name);
    return packed_config_write(&model->packed->scheme, ignore);
}
