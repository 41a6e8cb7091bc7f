#include "models/layers/residual.h"

#include "models/layers/split_linear.h"

/* Between [count, hidden] buffers. */
static void drop(const Pass *pass, RowDropout dropout, int64_t count, const void *in, void *out) {
    pass->device->backend->dropout(pass->device, &(Dropout){.dtype = pass->dtype,
                                                            .tokens = count,
                                                            .width = pass->hidden,
                                                            .stride = pass->hidden,
                                                            .gain = 1,
                                                            .seq_len = dropout.seq_len,
                                                            .first = dropout.first,
                                                            .rate = dropout.rate,
                                                            .place = dropout.place,
                                                            .in = in,
                                                            .out = out});
}

Hidden hidden_add(const Pass *pass, Hidden hidden, void *sum) {
    if (hidden.dropout.rate > 0) {
        void *dropped = hidden.residual ? (void *)hidden.branch : sum;
        drop(pass, hidden.dropout, pass->own_count, hidden.branch, dropped);
        hidden.branch = dropped;
    }
    if (!hidden.residual || !hidden.branch) {
        pass_copy_own_rows(pass, sum, hidden.residual ? hidden.residual : hidden.branch);
        return (Hidden){.residual = sum};
    }
    pass->device->backend->add_rows(pass->device, &(AddRows){.dtype = pass->dtype,
                                                             .tokens = pass->own_count,
                                                             .width = pass->hidden,
                                                             .period = pass->own_count,
                                                             .in = hidden.residual,
                                                             .rows = hidden.branch,
                                                             .out = sum});
    return (Hidden){.residual = sum};
}

RowDropout branch_dropout(const Branch *branch, const Pass *pass) {
    if (branch->dropout == 0)
        return (RowDropout){0};
    return (RowDropout){branch->dropout, pass->batch.seq_len, pass_first_own_token(pass),
                        branch->place};
}

RowDropout branch_defer_dropout(Branch *branch, const Pass *pass) {
    RowDropout dropout = branch_dropout(branch, pass);
    branch->dropout = 0;
    return dropout;
}

static void multiply(const Branch *branch, const Pass *pass, const void *in, void *out,
                     int64_t count) {
    pass_scale(pass, (Scale){.tokens = count,
                             .width = pass->hidden,
                             .factor = branch->factor,
                             .in = in,
                             .out = out});
}

/* All that follows the sum. */
static void *finish_branch(const Branch *branch, const Params *params, const Pass *pass,
                           void *partial) {
    void *own = pass_own_rows(pass, partial);
    if (branch->addend != NO_TENSOR) {
        const void *rows =
            pass_rows(pass, params_weight(params, branch->addend), branch->first_row);
        pass->device->backend->add_rows(pass->device,
                                        &(AddRows){.dtype = pass->dtype,
                                                   .tokens = pass->own_count,
                                                   .width = pass->hidden,
                                                   .period = branch->period,
                                                   .first = pass_first_own_token(pass),
                                                   .in = own,
                                                   .rows = rows,
                                                   .out = own,
                                                   .documents = branch->documents});
    }
    if (branch->factor > 0)
        multiply(branch, pass, own, own, pass->own_count);
    if (branch->dropout > 0)
        drop(pass, branch_dropout(branch, pass), pass->own_count, own, own);
    return own;
}

void *branch_forward(const Branch *branch, const Params *params, const Pass *pass, void *partial) {
    pass_exchange(pass, EXCHANGE_SUM, partial, false);
    return finish_branch(branch, params, pass, partial);
}

/* Without tensor parallelism the matmul is already the whole sum, and can take the bias. */
void *linear_branch_forward(Linear linear, Branch branch, const Params *params, const Pass *pass,
                            const void *x) {
    if (pass_mesh(pass)->size[AXIS_TENSOR] == 1)
        linear.parts[0].bias = branch.addend, branch.addend = NO_TENSOR;
    summed_linear_forward(&linear, params, pass, x, pass->scratch->exchange);
    return finish_branch(&branch, params, pass, pass->scratch->exchange);
}

const void *branch_backward(const Branch *branch, const Params *params, const Pass *pass,
                            const void *d_hidden) {
    const void *d_partial = d_hidden;
    if (branch->dropout > 0) {
        RowDropout all = branch_dropout(branch, pass);
        all.first = pass->first_token;
        drop(pass, all, pass->tokens, d_hidden, pass->scratch->exchange);
        d_partial = pass->scratch->exchange;
    }
    if (branch->factor > 0) {
        multiply(branch, pass, d_partial, pass->scratch->exchange, pass->tokens);
        d_partial = pass->scratch->exchange;
    }
    added_rows_gradient(branch->addend, params, pass,
                        (SumRows){.tokens = pass->own_count,
                                  .width = pass->hidden,
                                  .period = branch->period,
                                  .first = pass_first_own_token(pass),
                                  .x = pass_own_rows(pass, d_partial),
                                  .documents = branch->documents,
                                  .longest_document = pass->scratch->positions});
    return d_partial;
}
