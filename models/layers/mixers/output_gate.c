#include "models/layers/mixers/output_gate.h"

/* Where the rows of the pass's own tokens are not kept, the gate's columns are copied out. */
static bool is_kept_apart(const HeadExchange *exchange) {
    return exchange->ranks > 1;
}

void output_gate_need_bytes(const HeadExchange *exchange, const PassSize *size,
                            int64_t bytes[SAVED_COUNT]) {
    int64_t needed = size->tokens * exchange->result.stride * dtype_size(size->dtype);
    saved_need(bytes, SAVED_UNGATED, needed);
    saved_need(bytes, SAVED_GATE, is_kept_apart(exchange) ? needed : 0);
}

static void *columns_of(MixerGate gate, const HeadExchange *exchange, const Pass *pass,
                        const BlockBuffers *saved, bool backward) {
    return dtype_at(pass->dtype, head_exchange_rows(exchange, pass, saved, backward), gate.column);
}

static OutputGate operation_of(MixerGate gate, const HeadExchange *exchange, const Pass *pass,
                               const BlockBuffers *saved) {
    bool apart = is_kept_apart(exchange);
    return (OutputGate){.dtype = pass->dtype,
                        .tokens = pass->tokens,
                        .width = exchange->result.stride,
                        .gate_stride = apart ? exchange->result.stride : exchange->inputs.stride,
                        .silu = gate.silu,
                        .x = saved->buffers[SAVED_UNGATED],
                        .gate = apart ? saved->buffers[SAVED_GATE]
                                      : columns_of(gate, exchange, pass, saved, false),
                        .out = saved->buffers[SAVED_ATTENDED]};
}

void output_gate_forward(MixerGate gate, const HeadExchange *exchange, const Pass *pass,
                         const BlockBuffers *saved) {
    OutputGate op = operation_of(gate, exchange, pass, saved);
    if (is_kept_apart(exchange))
        pass_scale(pass, (Scale){.tokens = op.tokens,
                                 .width = op.width,
                                 .in_stride = exchange->inputs.stride,
                                 .in = columns_of(gate, exchange, pass, saved, false),
                                 .out = saved->buffers[SAVED_GATE]});
    pass->device->backend->output_gate_forward(pass->device, &op);
}

void output_gate_backward(MixerGate gate, const HeadExchange *exchange, const Pass *pass,
                          const BlockBuffers *saved, void *d_attended) {
    OutputGate op = operation_of(gate, exchange, pass, saved);
    void *d_columns = columns_of(gate, exchange, pass, saved, true);
    op.d_x = d_attended;
    op.d_gate = is_kept_apart(exchange) ? saved->buffers[SAVED_PACKED] : d_columns;
    pass->device->backend->output_gate_backward(pass->device, &op);
    if (is_kept_apart(exchange))
        pass_scale(pass, (Scale){.tokens = op.tokens,
                                 .width = op.width,
                                 .out_stride = exchange->inputs.stride,
                                 .in = op.d_gate,
                                 .out = d_columns});
}
