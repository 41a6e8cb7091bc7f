/* The compute stream's operations, replayed as CUDA graphs.
 *
 * Operations are held back until something else needs the stream: an event, a wait, a collective or
 * a copy to or from the host. Those held by then are a passage, which is known by every byte of its
 * operations' arguments. The first time, a passage is queued one operation at a time, which lets
 * the libraries make their plans. The second time it is captured, and from then on it is one
 * launch. So a graph cannot be stale, and none holds a collective, an event or a second stream.
 *
 * Graphs stay within GRAPH_DEVICE_BYTES and GRAPH_HOST_BYTES. Passages that come after those are
 * spent are queued as they are the first time, with a warning.
 */
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/common/variables.h"
#include "kernels/device.h"

/* Queues an operation on the compute stream. `variables` is on the device, or NULL. */
typedef Status (*Queue)(Device *device, const void *op, const Variables *variables);

typedef struct {
    Queue queue;
    const void *op; /* with its padding cleared, and its variables taken out */
    int64_t bytes;
    const Variables *variables; /* on the host; NULL if its kernel needs none */
} Operation;

/* Stray bytes between an operation's fields would make every passage look new. */
#ifdef __has_builtin
#if __has_builtin(__builtin_clear_padding)
#define CLEARS_PADDING true
#define CLEAR_PADDING(op) __builtin_clear_padding(op)
#endif
#endif
#ifndef CLEARS_PADDING
#define CLEARS_PADDING false
#define CLEAR_PADDING(op) ((void)0)
#endif

typedef struct Graphs Graphs;

/* `variables` is the caller's device memory, with room for a VariableTable. */
Status graphs_create(Device *device, cudaStream_t stream, Variables *variables, Graphs **made);

/* Copies the operation and holds it back. */
void graphs_add(Graphs *graphs, const Operation *operation);

/* The rest accept NULL. */

/* Queues what is held. Failures stick to the device. */
void graphs_flush(Graphs *graphs);
/* The same, before an operation on groups of rows. The few operations between two such have sizes
 * that seldom come again, so a short passage is not remembered. */
void graphs_interrupt(Graphs *graphs);
/* Whether the operation now being queued is being captured, and so may not make the host wait. */
bool graphs_capturing(const Graphs *graphs);
/* Drops every graph, before plans or memory that they may refer to go. The stream must be idle. */
void graphs_forget(Graphs *graphs);
/* The stream must be idle. */
void graphs_destroy(Graphs *graphs);
