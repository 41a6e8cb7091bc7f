#include "models/layers/params.h"

#include "base/memory.h"
#include "base/normal.h"
#include "base/random.h"
#include "models/config/family.h"

/* The parts of a fused tensor are told apart by the ends of their names. */
static int append(const Declaration *at, Tensor tensor) {
    static const char *const of_two[] = {"gate", "up"}, *const of_three[] = {"q", "k", "v"};
    HfLayout *in_hf = &tensor.in_hf;
    size_t length = strlen(tensor.name);
    in_hf->parts = (int)max64(in_hf->parts, 1);
    in_hf->run = in_hf->run ? in_hf->run : tensor.rows;
    if (in_hf->parts > 1)
        snprintf(tensor.name + length, sizeof tensor.name - length, "[%s]",
                 in_hf->label ? in_hf->label
                              : (in_hf->parts == 2 ? of_two : of_three)[in_hf->part]);
    tensor.unit = at->unit;
    tensor.is_matrix = tensor.columns > 0;
    tensor.columns = max64(tensor.columns, 1);
    tensor.granule = max64(tensor.granule, 1);
    APPEND(at->table->tensors, at->table->count) = tensor;
    return at->table->count - 1;
}

int declare_tensor(const Declaration *at, const char *prefix, const char *module, Tensor tensor) {
    HfLayout *in_hf = &tensor.in_hf;
    if (tensor.stack) {
        in_hf->stack = &at->config->family->names->stacks;
        in_hf->run = tensor.rows / tensor.stack / (in_hf->gated ? 2 : 1);
        in_hf->transposed = in_hf->stack->form == STACKS_TRANSPOSED;
        in_hf->bare = true;
    }
    snprintf(tensor.name, sizeof tensor.name, "%s%s%s", prefix, module,
             !in_hf->bare                     ? tensor.is_bias ? ".bias" : ".weight"
             : tensor.stack && tensor.is_bias ? "_bias"
                                              : "");
    tensor.std = at->config->std;
    return append(at, tensor);
}

int declare_adapter_tensor(const Declaration *at, int adapted, const char *name, Tensor tensor) {
    const Tensor *own = &at->table->tensors[adapted];
    int length = own->stack ? (int)strlen(own->name) : tensor_module_length(own);
    snprintf(tensor.name, sizeof tensor.name, "%.*s.%s", length, own->name, name);
    tensor.adapts = adapted;
    return append(at, tensor);
}

Tensor bias_of(Tensor weight) {
    weight.is_bias = true;
    weight.columns = 0;
    weight.split = weight.split == SPLIT_COLUMNS ? SPLIT_NONE : weight.split;
    return weight;
}

Tensor norm_weight(const ModelConfig *config, int64_t width) {
    return (Tensor){.rows = width, .plus_one = config->norm == MODEL_NORM_RMS_PLUS_ONE};
}

Placement declared_part(const Declaration *at, int tensor) {
    return tensor_place(&at->table->tensors[tensor], at->mesh);
}

static float first_value(const Tensor *tensor, uint64_t key, int64_t position) {
    if (tensor->kind == TENSOR_LORA_A)
        return (float)((2 * random_uniform(key, (uint64_t)position) - 1) /
                       sqrt((double)tensor->columns));
    if (tensor->is_log_rate)
        return (float)log(0.01 + (16 - 0.01) * random_uniform(key, (uint64_t)position));
    bool is_added = tensor->is_bias || tensor->plus_one || tensor->role == BLOCK_SINKS;
    return tensor->is_matrix || is_added ? 0 : 1;
}

static void clear_zero_row(const Tensor *tensor, Stretch stretch, float *values) {
    int64_t start = tensor->zero_row * tensor->columns - stretch.position;
    for (int64_t i = max64(start, 0); i < min64(start + tensor->columns, stretch.count); i++)
        values[i] = 0;
}

void tensor_initialise(const Tensor *tensor, uint64_t seed, const Region *region, float *values) {
    uint64_t key = seed;
    for (const char *at = tensor->name; *at; at++)
        key = random_key(key, (unsigned char)*at);
    for (int64_t done = 0; done < region->count;) {
        Stretch stretch = region_stretch(region, tensor->columns, done);
        if (tensor->is_matrix && tensor->kind == TENSOR_PLAIN)
            normal_fill(key, stretch.position, stretch.count, (float)tensor->std, values + done);
        else
            for (int64_t i = 0; i < stretch.count; i++)
                values[done + i] = first_value(tensor, key, stretch.position + i);
        if (tensor->has_zero_row)
            clear_zero_row(tensor, stretch, values + done);
        done += stretch.count;
    }
}

const void *params_weight(const Params *params, int tensor) {
    if (tensor == NO_TENSOR)
        return NULL;
    int index = params->table->tensors[tensor].group;
    const ParamGroup *group = &params->groups[index];
    return (const char *)params->weights[index] +
           state_gathered_bytes(&group->state, group->layout.placements[tensor].offset);
}

bool params_plus_one(const Params *params, int tensor) {
    return tensor == NO_TENSOR || params->table->tensors[tensor].plus_one;
}

const Nf4Cover *params_cover(const Params *params, int tensor) {
    const ParamGroup *group = &params->groups[params->table->tensors[tensor].group];
    return state_is_nf4(&group->state) ? &group->layout.placements[tensor].cover : NULL;
}

bool params_in_fp8(const Params *params, int tensor) {
    return params->groups[params->table->tensors[tensor].group].state.settings.fp8;
}

bool params_trains(const Params *params, int tensor) {
    return params->groups[params->table->tensors[tensor].group].state.settings.trainable;
}

bool params_share_group(const Params *params, int one, int other) {
    return params->table->tensors[one].group == params->table->tensors[other].group;
}

Gradient params_gradient(const Params *params, int tensor) {
    if (tensor == NO_TENSOR)
        return (Gradient){0};
    int index = params->table->tensors[tensor].group;
    const ParamGroup *group = &params->groups[index];
    GradientTarget unit = params->gradients[index];
    if (!group->state.settings.trainable)
        return (Gradient){0};
    return (Gradient){dtype_at(unit.dtype, unit.data, group->layout.placements[tensor].offset),
                      unit.dtype, unit.accumulate};
}

Gradient params_vector_gradient(const Params *params, int tensor) {
    Gradient gradient = params_gradient(params, tensor);
    return gradient.data ? gradient : (Gradient){.data = params->discard, .dtype = DTYPE_F32};
}

void params_accumulate(Params *params) {
    for (int group = 0; group < MAX_PARAM_GROUPS; group++)
        params->gradients[group].accumulate = true;
}
