/* This rank's shards of the weights, the gradients and AdamW's state: flat arrays in one layout. */
#pragma once

#include "kernels/arena.h"
#include "shard/parallel/layout.h"

/* What a checkpoint holds of each tensor. The numbers are part of its format. */
typedef enum { STATE_MASTER = 0, STATE_FIRST = 1, STATE_SECOND = 2, STATE_KIND_COUNT } StateKind;

/* State moves between files and the device in chunks of at most this many elements. */
enum { STATE_CHUNK = 1 << 20 };

typedef struct {
    DType dtype, state_dtype, gradient_dtype;
    bool training;          /* false keeps only the weights */
    bool offload_optimizer; /* masters and moments live in host memory */
    int threads;            /* that fill or save it */
} StateSettings;

typedef struct {
    void *data;
    DType dtype;
    MemoryKind memory;
} StateArray;

typedef struct {
    const Layout *layout;
    Device *device;
    StateSettings settings;
    void *weights, *gradients; /* on the device */
    /* Where the weights have the state's type, they are their own master. */
    StateArray arrays[STATE_KIND_COUNT];
    bool has_master;
    char *staging; /* [threads] of a chunk in fp32, then in bf16 */
} State;

void state_lay_out(State *state, const Layout *layout, const StateSettings *settings, Arena *arena);

/* Zeroes everything, on STREAM_COMPUTE. The padding between tensors must be zero, and stays so. */
Status state_clear(State *state);

/* Gives a region's values. It runs on several threads at once, numbered from 0. */
typedef Status (*StateSource)(void *context, int thread, int tensor, StateKind kind,
                              const Region *region, float *values);

/* Fills the first `kinds` kinds from a source, asking only for this rank's regions. */
Status state_fill(State *state, int kinds, StateSource source, void *context);

/* Starts copying elements to MEMORY_HOST, in the array's type. No stream may have work left that
 * changes the state; the copy is complete when STREAM_COMPUTE is. */
void state_read(const State *state, StateKind kind, int64_t offset, int64_t count, void *to);
