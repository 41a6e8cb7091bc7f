#include "models/fp8_summary.h"

#include "models/config/family.h"
#include "models/units/decoder.h"

/* Each module is named once, however many blocks and parts it has. */
static Path unaligned_modules(const ModelConfig *config, const TensorTable *table) {
    Path list = {""};
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        if (tensor->fp8 != FP8_UNALIGNED)
            continue;
        Path item = path_format(" %s,", config->family->names->block[tensor->role]);
        if (!strstr(list.text, item.text))
            list = path_format("%s%s", list.text, item.text);
    }
    return list;
}

Path fp8_summary(const ModelConfig *config, const Mesh *mesh) {
    Decoder decoder;
    TensorTable table;
    decoder_declare(&decoder, config, mesh, &table);
    Path text = path_format("the blocks' linear layers are in FP8"),
         unaligned = unaligned_modules(config, &table);
    if (tensor_table_experts(&table))
        text = path_format("%s; the routed experts stay in bf16", text.text);
    if (unaligned.text[0])
        text = path_format("%s;%s whose widths%s are not multiples of %d, stay in bf16", text.text,
                           unaligned.text, mesh->size[AXIS_TENSOR] > 1 ? " on a tensor rank" : "",
                           FP8_ALIGNMENT);
    decoder_free(&decoder);
    tensor_table_free(&table);
    return text;
}

Status fp8_check_unquantised(const ModelConfig *config) {
    const Compression *compression = &config->compression;
    if (!compression->weight_bits && !compression->activation_bits)
        return OK;
    return fail(
        ERROR_INPUT,
        "a model with --quantize-%s cannot go with --precision fp8, which would round them again",
        compression->weight_bits ? "weights" : "activations");
}

Status fp8_check_has_effect(const ModelConfig *config, const Mesh *mesh) {
    Decoder decoder;
    TensorTable table;
    decoder_declare(&decoder, config, mesh, &table);
    bool has_effect = false;
    for (int i = 0; i < table.count; i++)
        has_effect |= table.tensors[i].fp8 == FP8_FIRST_PART;
    decoder_free(&decoder);
    tensor_table_free(&table);
    if (has_effect)
        return OK;
    return fail(ERROR_INPUT,
                "--precision fp8 has no effect, because no linear layer of the blocks has widths "
                "that are multiples of %d on each tensor rank; use --precision bf16",
                FP8_ALIGNMENT);
}
