#include "models/layers/params.h"

#include "base/memory.h"
#include "base/normal.h"
#include "base/random.h"

int declare_tensor(const Declaration *at, const char *prefix, const char *module, Tensor tensor) {
    static const char *const parts[] = {"[q]", "[k]", "[v]"};
    snprintf(tensor.name, sizeof tensor.name, "%s%s.%s%s", prefix, module,
             tensor.is_bias ? "bias" : "weight",
             tensor.in_hf.parts ? parts[tensor.in_hf.part] : "");
    tensor.unit = at->unit;
    tensor.is_matrix = tensor.columns > 0;
    tensor.columns = max64(tensor.columns, 1);
    tensor.granule = max64(tensor.granule, 1);
    tensor.std = at->config->std;
    if (tensor.in_hf.parts == 0)
        tensor.in_hf = (HfLayout){.parts = 1, .run = tensor.rows};
    APPEND(at->table->tensors, at->table->count) = tensor;
    return at->table->count - 1;
}

Tensor bias_of(Tensor weight) {
    weight.is_bias = true;
    weight.columns = 0;
    weight.split = weight.split == SPLIT_ROWS ? SPLIT_ROWS : SPLIT_NONE;
    return weight;
}

Placement declared_part(const Declaration *at, int tensor) {
    return tensor_place(&at->table->tensors[tensor], at->mesh);
}

void tensor_initialise(const Tensor *tensor, uint64_t seed, const Region *region, float *values) {
    uint64_t key = seed;
    for (const char *at = tensor->name; *at; at++)
        key = random_key(key, (unsigned char)*at);
    for (int64_t done = 0; done < region->count;) {
        Stretch stretch = region_stretch(region, tensor->columns, done);
        if (tensor->is_matrix)
            normal_fill(key, stretch.position, stretch.count, (float)tensor->std, values + done);
        for (int64_t i = 0; !tensor->is_matrix && i < stretch.count; i++)
            values[done + i] = tensor->is_bias ? 0 : 1;
        done += stretch.count;
    }
}

const void *params_weight(const Params *params, int tensor) {
    if (tensor == NO_TENSOR)
        return NULL;
    int index = params->table->tensors[tensor].group;
    const ParamGroup *group = &params->groups[index];
    return dtype_at(group->state.settings.dtype, params->weights[index],
                    group->layout.placements[tensor].offset);
}

DType params_dtype(const Params *params, int tensor) {
    return params->groups[params->table->tensors[tensor].group].state.settings.dtype;
}

Gradient params_gradient(const Params *params, int tensor) {
    if (tensor == NO_TENSOR)
        return (Gradient){0};
    int index = params->table->tensors[tensor].group;
    const ParamGroup *group = &params->groups[index];
    GradientTarget unit = params->gradients[index];
    DType dtype = group->state.settings.gradient_dtype;
    if (!group->state.settings.trainable)
        return (Gradient){0};
    return (Gradient){dtype_at(dtype, unit.data, group->layout.placements[tensor].offset), dtype,
                      unit.accumulate};
}

Gradient params_vector_gradient(const Params *params, int tensor) {
    Gradient gradient = params_gradient(params, tensor);
    return gradient.data ? gradient : (Gradient){.data = params->discard, .dtype = DTYPE_F32};
}

void params_accumulate(Params *params) {
    for (int group = 0; group < MAX_PARAM_GROUPS; group++)
        params->gradients[group].accumulate = true;
}
