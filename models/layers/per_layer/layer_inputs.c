#include "models/layers/per_layer/layer_inputs.h"

#include "models/config/family.h"
#include "models/layers/lookup.h"
#include "models/layers/lora.h"

static int64_t width_of(const LayerInputs *inputs) {
    return inputs->layers * inputs->size;
}

/* Dividing a norm's input by √hidden is the same as multiplying its epsilon by hidden. */
LayerInputs layer_inputs_declare(const Declaration *at) {
    const ModelConfig *config = at->config;
    const FamilyNames *names = config->family->names;
    LayerInputs inputs = {.size = config->layer_input_size,
                          .layers = config->layers,
                          .padding_id = config->padding_id,
                          .epsilon = (float)(config->norm_epsilon * (double)config->hidden)};
    if (inputs.size == 0)
        return inputs;
    Tensor table = {
        .rows = config->layer_input_vocabulary, .columns = width_of(&inputs), .split = SPLIT_ROWS};
    inputs.table = declare_tensor(at, names->prefix, names->layer_table, table);
    inputs.part = declared_part(at, inputs.table);
    int weight = declare_tensor(
        at, names->prefix, names->layer_projection,
        (Tensor){.rows = width_of(&inputs), .columns = config->hidden, .feeds_blocks = true});
    inputs.projection = linear_of(at, &weight, NULL, 1);
    bool targets[MAX_LINEAR_PARTS] = {lora_adapts(&config->lora, &at->table->tensors[weight])};
    lora_declare(at, targets, &inputs.projection);
    inputs.norm =
        declare_tensor(at, names->prefix, names->layer_norm, norm_weight(config, inputs.size));
    return inputs;
}

void layer_inputs_lay_out_pass(const LayerInputs *inputs, const LayerInputsUse *use, Pass *pass,
                               Arena *arena) {
    int64_t column = use->own * dtype_size(use->dtype);
    pass->layer_inputs = activations_take(arena, column * width_of(inputs));
    if (!use->makes)
        return;
    pass->layer_projected = activations_take(arena, column * width_of(inputs));
    pass->embedded = activations_take(arena, column * inputs->projection.in);
}

void layer_inputs_lay_out_scratch(const LayerInputs *inputs, const LayerInputsUse *use,
                                  Scratch *scratch, Arena *arena) {
    int64_t own_bytes = use->own * width_of(inputs) * dtype_size(use->dtype);
    scratch->layer_exchange =
        activations_take(arena, use->makes ? use->tensor_ranks * own_bytes : 0);
    scratch->d_layer_inputs = activations_take(arena, use->backward ? own_bytes : 0);
}

static HeadNorm norm_of(const LayerInputs *inputs, const Params *params, const Pass *pass,
                        void *x) {
    return (HeadNorm){.dtype = pass->dtype,
                      .tokens = pass->own_count,
                      .heads = inputs->layers,
                      .stride = width_of(inputs),
                      .head_size = inputs->size,
                      .epsilon = inputs->epsilon,
                      .x = x,
                      .saved = pass->layer_projected,
                      .weight = params_weight(params, inputs->norm),
                      .plus_one = params_plus_one(params, inputs->norm)};
}

static void exchange(const LayerInputs *inputs, const Pass *pass, ExchangeKind kind) {
    tensor_parallel_exchange(pass->parallel,
                             &(Exchange){kind, pass->dtype, pass->share * width_of(inputs),
                                         pass->scratch->layer_exchange, false});
}

static void *own_table_rows(const LayerInputs *inputs, const Pass *pass) {
    return dtype_at(pass->dtype, pass->scratch->layer_exchange, pass->own_first * width_of(inputs));
}

/* out = or += √size · in. */
static void multiply(const LayerInputs *inputs, const Pass *pass, const void *in, void *out,
                     bool adds) {
    pass_scale(pass, (Scale){.tokens = pass->own_count,
                             .width = width_of(inputs),
                             .factor = pass_rounded(pass, sqrt((double)inputs->size)),
                             .in = in,
                             .out = out,
                             .accumulate = adds});
}

void layer_inputs_forward(const LayerInputs *inputs, const Params *params, const Pass *pass,
                          const void *embedded) {
    const Backend *backend = pass->device->backend;
    pass_copy_own_rows(pass, pass->embedded, embedded);
    Pass own = pass_own_tokens(pass);
    linear_forward(&inputs->projection, params, &own, own.tokens, embedded, pass->layer_inputs);
    HeadNorm norm = norm_of(inputs, params, pass, pass->layer_inputs);
    backend->head_norm_forward(pass->device, &norm);

    backend->embedding_forward(pass->device,
                               &(EmbeddingForward){.dtype = pass->dtype,
                                                   .tokens = pass->tokens,
                                                   .width = width_of(inputs),
                                                   .first_id = inputs->part.box.row,
                                                   .table_rows = inputs->part.box.rows,
                                                   .ids = pass_inputs(pass),
                                                   .table = params_weight(params, inputs->table),
                                                   .out = pass->scratch->layer_exchange});
    exchange(inputs, pass, EXCHANGE_SUM);
    multiply(inputs, pass, own_table_rows(inputs, pass), pass->layer_inputs, true);
}

void layer_inputs_backward(const LayerInputs *inputs, const Params *params, const Pass *pass,
                           void *d_hidden) {
    const Backend *backend = pass->device->backend;
    void *d_inputs = pass->scratch->d_layer_inputs;
    Gradient d_table = params_gradient(params, inputs->table);
    multiply(inputs, pass, d_inputs, own_table_rows(inputs, pass), false);
    exchange(inputs, pass, EXCHANGE_GATHER);
    const Box *part = &inputs->part.box;
    lookup_backward((LookupRows){width_of(inputs), part->row, part->rows, inputs->padding_id}, pass,
                    pass->scratch->layer_exchange, d_table);

    Gradient d_norm = params_vector_gradient(params, inputs->norm);
    HeadNorm norm = norm_of(inputs, params, pass, d_inputs);
    norm.gradient_dtype = d_norm.dtype, norm.d_weight = d_norm.data,
    norm.accumulate = d_norm.accumulate;
    backend->head_norm_backward(pass->device, &norm);
    Pass own = pass_own_tokens(pass);
    linear_backward(&inputs->projection, params, &own, own.tokens, pass->embedded, d_inputs,
                    pass->embedded);
    pass_scale(pass, (Scale){.tokens = pass->own_count,
                             .width = pass->hidden,
                             .in = pass->embedded,
                             .out = pass_own_rows(pass, d_hidden),
                             .accumulate = true});
    pass_exchange(pass, EXCHANGE_GATHER, d_hidden, false);
}
