/* The gate that turns a mixer's SAVED_UNGATED into its SAVED_ATTENDED. It is some columns of the
 * input layer's result, which stay with their tokens under context parallelism. */
#pragma once

#include "models/layers/mixers/head_exchange.h"

typedef struct {
    int64_t column;
    bool silu; /* or the sigmoid */
} MixerGate;

/* Raises the sizes of the buffers that it uses, but for SAVED_ATTENDED. */
void output_gate_need_bytes(const HeadExchange *exchange, const PassSize *size,
                            int64_t bytes[SAVED_COUNT]);

void output_gate_forward(MixerGate gate, const HeadExchange *exchange, const Pass *pass,
                         const BlockBuffers *saved);
/* Turns d_attended into the gradient of SAVED_UNGATED, and writes the gate's own in its columns. */
void output_gate_backward(MixerGate gate, const HeadExchange *exchange, const Pass *pass,
                          const BlockBuffers *saved, void *d_attended);
