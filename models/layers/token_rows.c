#include "models/layers/token_rows.h"

TokenRows token_rows_declare(const Declaration *at, int weight, bool wanted) {
    const LoraConfig *lora = &at->config->lora;
    if (!wanted)
        return (TokenRows){.tensor = NO_TENSOR};
    Tensor tensor = {
        .kind = TENSOR_TOKEN_ROWS, .rows = lora_token_count(lora), .columns = at->config->hidden};
    return (TokenRows){
        lora, declare_adapter_tensor(at, weight, "token_adapter.trainable_tokens_delta", tensor),
        declared_part(at, weight).box};
}

TokenRun token_run(const TokenRows *rows, int index) {
    const TokenRange *ranges = rows->lora->tokens, *range = &ranges[index];
    int64_t first = max64(range->first, rows->words.row);
    int64_t end = min64(range->first + range->count, rows->words.row + rows->words.rows);
    TokenRun run = {first - rows->words.row, max64(end - first, 0), first - range->first};
    for (int i = 0; i < index; i++)
        run.own_first += ranges[i].count;
    return run;
}

void token_rows_apply(const TokenRows *rows, int weight, const Params *params, const Pass *pass) {
    for (int i = 0; i < token_run_count(rows); i++) {
        TokenRun run = token_run(rows, i);
        if (run.count > 0)
            pass->device->backend->copy(
                pass->device, STREAM_COMPUTE,
                &(Copy){COPY_ON_DEVICE, pass_rows(pass, params_weight(params, weight), run.first),
                        pass_rows(pass, params_weight(params, rows->tensor), run.own_first),
                        run.count * pass->hidden * dtype_size(pass->dtype)});
    }
}

Gradient token_rows_open_gradient(const TokenRows *rows, const Params *params, const Pass *pass) {
    Gradient gradient = rows->lora ? params_gradient(params, rows->tensor) : (Gradient){0};
    if (gradient.data && !gradient.accumulate)
        pass->device->backend->zero(pass->device, STREAM_COMPUTE, gradient.data,
                                    lora_token_count(rows->lora) * pass->hidden *
                                        dtype_size(gradient.dtype));
    gradient.accumulate = true;
    return gradient;
}
