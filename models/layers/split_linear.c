#include "models/layers/split_linear.h"

#include "models/layers/linear_fp8.h"

/* A matrix that is put together for each use is read, written and read again. */
enum { ASSEMBLY_PASSES = 3 };

/* Each chunk after the first reads the weights again, and hides the exchange of one rank's rows.
 * Between hosts of several ranks a ring is faster than transfers, since it uses all their adapters.
 */
bool split_linear_is_chunked(const Linear *linear, const Params *params, const Pass *pass,
                             int near) {
    int ranks = pass_mesh(pass)->size[AXIS_TENSOR];
    if (ranks == 1 || (near > 1 && near < ranks))
        return false;
    LinearNeeds needs = {0};
    linear_need(linear, params, &needs);
    int64_t reread = linear->in_stride * linear->out * (needs.matrix ? ASSEMBLY_PASSES : 1);
    return reread <= pass->parallel->exchange_worth * pass->share * pass->hidden;
}

static bool is_chunked(const Linear *linear, const Params *params, const Pass *pass) {
    const Collective *group = pass_mesh(pass)->groups[GROUP_TENSOR];
    return group && !linear_is_fp8(linear, pass) &&
           split_linear_is_chunked(linear, params, pass, group->near);
}

/* `wide` is the operand that is not exchanged: y after a gather, and x before a sum. */
static void run_chunks(const Linear *linear, const Params *params, const Pass *pass,
                       const Exchange *exchange, const void *wide) {
    bool gathers = exchange->kind == EXCHANGE_GATHER;
    for (int turn = 0; turn < pass_mesh(pass)->size[AXIS_TENSOR]; turn++) {
        ExchangeChunk chunk = tensor_parallel_open_chunk(pass->parallel, exchange, turn);
        int64_t first = chunk.owner * pass->share;
        Pass part = *pass;
        part.first_token += first;
        part.tokens = min64(pass->share, pass->tokens - first);
        void *rows =
            dtype_at(pass->dtype, wide, first * (gathers ? linear->out : linear->in_stride));
        linear_forward(linear, params, &part, part.tokens, gathers ? chunk.part : rows,
                       gathers ? rows : chunk.part);
        tensor_parallel_close_chunk(pass->parallel, exchange, turn);
    }
}

/* A pass of this rank's own tokens has nothing to gather. */
void gathered_linear_forward(const Linear *linear, const Params *params, const Pass *pass, void *x,
                             void *y) {
    bool has_all = pass->tokens == pass->own_count;
    if (!has_all && is_chunked(linear, params, pass)) {
        Exchange exchange = pass_exchange_of(pass, EXCHANGE_GATHER, x, true);
        run_chunks(linear, params, pass, &exchange, y);
        return;
    }
    if (!has_all)
        pass_exchange(pass, EXCHANGE_GATHER, x, false);
    linear_forward(linear, params, pass, pass->tokens, x, y);
}

void summed_linear_forward(const Linear *linear, const Params *params, const Pass *pass,
                           const void *x, void *y) {
    if (is_chunked(linear, params, pass)) {
        /* The ranks take the chunks in different orders, so they round all tokens first. */
        Linear rounded = *linear;
        rounded.rounding = INPUT_UNROUNDED;
        x = rounded_input(linear->rounding, pass, pass->tokens, linear->in_stride, x);
        Exchange exchange = pass_exchange_of(pass, EXCHANGE_SUM, y, true);
        run_chunks(&rounded, params, pass, &exchange, x);
        return;
    }
    linear_forward(linear, params, pass, pass->tokens, x, y);
    pass_exchange(pass, EXCHANGE_SUM, y, false);
}
