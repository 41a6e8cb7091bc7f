#include "models/size.h"

#include "base/log.h"

int64_t tensor_active_elements(const ModelConfig *config, const Tensor *tensor) {
    int64_t elements = tensor_elements(tensor);
    return tensor->stack ? elements / tensor->stack * config->experts.chosen : elements;
}

int64_t model_active_parameters(const ModelConfig *config, const TensorTable *table) {
    int64_t count = tensor_table_parameters(table);
    for (const Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++)
        if (tensor->kind == TENSOR_PLAIN)
            count -= tensor_elements(tensor) - tensor_active_elements(config, tensor);
    return count;
}

Path model_size_text(const ModelConfig *config, const TensorTable *table) {
    int64_t all = tensor_table_parameters(table), active = model_active_parameters(config, table);
    Path text = path_format("%s parameters", figure_count((double)all).text);
    return active == all
               ? text
               : path_format("%s (%s active)", text.text, figure_count((double)active).text);
}
