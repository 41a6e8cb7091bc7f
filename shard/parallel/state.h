/* This rank's shards of a parameter group: its weights, gradients and optimizer state, as flat
 * arrays in one layout.
 *
 * What lasts from step to step lies in named slots. The first is the master weights, and the
 * optimizer names the next; nothing here, or in a checkpoint, knows what they mean. Matrices that
 * are pruned have their mask in one more.
 */
#pragma once

#include "kernels/arena.h"
#include "shard/parallel/layout.h"

#define MASTER_SLOT "master"
#define MASK_SLOT "mask" /* 1 where a weight is kept, and 0 where it is pruned */
enum { STATE_MASTER = 0, MAX_OPTIMIZER_SLOTS = 2, MAX_STATE_SLOTS = 2 + MAX_OPTIMIZER_SLOTS };

/* State moves between files and the device in chunks of at most this many elements. */
enum { STATE_CHUNK = 1 << 20 };

typedef struct {
    bool trainable;  /* false keeps only the weights */
    DType dtype;     /* that the weights are used in and, unless in NF4, stored and gathered in */
    Storage storage; /* STORAGE_OWN for what trains */
    bool fp8;        /* they are gathered and used as `codes`, which fp8_weights.h fills */
    bool compressed; /* they are used as compressed_weights.h makes them, before any FP8 */
    bool masked;     /* with that: it has a mask */
    DType state_dtype, gradient_dtype;
    const char *optimizer_slots[MAX_OPTIMIZER_SLOTS]; /* NULL past the last */
    bool offload_optimizer;                           /* the slots live in host memory */
    int threads;                                      /* that fill or save it */
    char *staging; /* [threads] of a chunk in fp32, then in a narrower type */
} StateSettings;

typedef struct {
    const char *name;
    void *data;
    DType dtype;
    MemoryKind memory;
} StateSlot;

typedef struct {
    const Layout *layout;
    Device *device;
    StateSettings settings;
    void *weights, *gradients; /* on the device */
    Fp8 *codes;                /* likewise, or NULL */
    void *compressed;          /* likewise, in the weights' type */
    StateSlot slots[MAX_STATE_SLOTS];
    int slot_count;  /* without the mask's, which follows them */
    bool has_master; /* if not, the weights are their own master */
} State;

static inline bool state_is_nf4(const State *state) {
    return state->settings.storage == STORAGE_NF4;
}

/* Those that a checkpoint holds. */
static inline int state_saved_slots(const State *state) {
    return state->slot_count + state->settings.masked;
}

/* On the device, or NULL. */
static inline Bf16 *state_mask(const State *state) {
    return state->settings.masked ? state->slots[state->slot_count].data : NULL;
}

/* The values that the forward pass is to have. */
static inline void *state_used_weights(const State *state) {
    return state->settings.compressed ? state->compressed : state->weights;
}

/* Of that many weights, as they are stored. */
static inline int64_t state_weight_bytes(const State *state, int64_t count) {
    return state_is_nf4(state) ? nf4_bytes(count) : count * dtype_size(state->settings.dtype);
}

/* The same as they are gathered and used. */
static inline int64_t state_gathered_bytes(const State *state, int64_t count) {
    return state->settings.fp8 ? count * (int64_t)sizeof(Fp8) : state_weight_bytes(state, count);
}

/* A model's states are filled one after the other, so they share this. */
char *state_take_staging(int threads, Arena *arena);
void state_lay_out(State *state, const Layout *layout, const StateSettings *settings, Arena *arena);

/* Gives a region's values in the slot of that name. It runs on several threads at once, numbered
 * from 0. */
typedef Status (*StateSource)(void *context, int thread, int tensor, const char *slot,
                              const Region *region, float *values);

/* What is filled besides the weights, as bits. */
typedef enum { FILL_WEIGHTS = 0, FILL_OPTIMIZER = 1, FILL_MASK = 2 } StateFill;

/* Asks the source only for this rank's regions. All else becomes zero, as the padding between
 * tensors must be and stays. */
Status state_fill(State *state, StateFill fill, StateSource source, void *context);

/* Starts copying elements to MEMORY_HOST, in the slot's type. No stream may have work left that
 * changes the state; the copy is complete when STREAM_COMPUTE is. */
void state_read(const State *state, int slot, int64_t offset, int64_t count, void *to);

/* These two take a piece of STATE_CHUNK elements at most, and wait for STREAM_COMPUTE. The first
 * gives its master weights in the staging buffer. The second makes what is there the mask. */
Status state_fetch_masters(const State *state, const Piece *piece, float **values);
Status state_store_mask(const State *state, const Piece *piece);
