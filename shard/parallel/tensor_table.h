/* A model as a list of logical tensors. Sharding, the optimizer, the gradient norm, checkpoints and
 * export read this table and know nothing else about the model. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/nf4.h"

enum { TENSOR_NAME_BYTES = 112, NO_TENSOR = -1, EMBEDDING_TENSOR = 0 };

/* Rows and columns are split over the tensor axis, and whole experts over the expert group. */
typedef enum { SPLIT_NONE, SPLIT_ROWS, SPLIT_COLUMNS, SPLIT_EXPERTS } Split;

/* How a family's published files hold a stack of experts. */
typedef struct {
    enum {
        STACKS_FUSED,      /* [experts, out, in] */
        STACKS_APART,      /* a module for each matrix of each expert; the fused form is read too */
        STACKS_TRANSPOSED, /* [experts, in, out], where the gate's outputs alternate with up's */
    } form;
    const char *gate, *up, *down; /* those modules, or NULL where transformers loads none */
} StackFiles;

/* How Hugging Face's files hold a tensor; checkpoint/hf/hf_layout.h does the arithmetic. Zeroed, it
 * is a module's weight or bias, as it is. */
typedef struct {
    /* Neighbours in the table may be fused into one, which has `run` rows of each in turn. Each
     * part has its own `run`, where 0 is all of its rows, and all take as many turns. */
    int parts, part;
    int64_t run;
    const char *label; /* of a part; by default q, k and v of three, and gate and up of two */

    bool transposed;
    bool depthwise; /* a convolution's [channels, 1, kernel] */
    bool bare;      /* a parameter whose name has no ".weight", as a stack's never has */
    bool fp32;      /* whatever the type of an export */

    bool gated;              /* each expert of a stack has its gate's rows, and then up's */
    const StackFiles *stack; /* set when a stack is declared, which also sets `run` */
} HfLayout;

/* A piece of many names that the published files spell otherwise; or NULLs. */
typedef struct {
    const char *in_memory, *in_files;
} Renaming;

/* What a tensor is to the model. The last three are an adapter's, and an export merges them into
 * the tensor that they adapt. */
typedef enum { TENSOR_PLAIN, TENSOR_LORA_A, TENSOR_LORA_B, TENSOR_TOKEN_ROWS } TensorKind;

/* Where a run keeps a tensor's values for good. */
typedef enum {
    STORAGE_OWN,  /* in its checkpoints */
    STORAGE_BASE, /* in the base model, which its checkpoints name */
    STORAGE_NF4,  /* there too, but the run rounds them to NF4 */
} Storage;

/* What a matrix is to a run in FP8, on the mesh that declared it. The tensors that one matmul
 * covers are neighbours. */
typedef enum {
    FP8_NEVER,
    FP8_UNALIGNED, /* it stays in bf16 only because of its layer's widths */
    FP8_FIRST_PART,
    FP8_LATER_PART,
} Fp8Role;

typedef enum { HEAD_NONE, HEAD_MASKED_LM, HEAD_NEXT_SENTENCE, HEAD_KINDS } EncoderHead;

/* A unit is what is gathered and reduced as one: the embedding, each block, and the head. */
typedef struct {
    char name[TENSOR_NAME_BYTES]; /* as in transformers' memory; a part adds "[label]" */
    int64_t rows, columns;        /* [out, in]; a vector is one column */
    int64_t stack;                /* the experts whose tensors lie one below the other, or 0 */
    bool is_matrix;               /* matrices are decayed and start random */
    bool is_bias;                 /* starts at 0; other vectors start at 1 */
    bool plus_one;                /* a norm's weight that is used as 1 + w, and starts at 0 too */
    bool is_log_rate; /* starts as the logarithm of a number that is uniform from 0.01 to 16 */
    double std;       /* of a matrix's first values */
    int unit, group;  /* its unit, and its parameter group */
    bool follows;     /* lies directly after the tensor before it, so that one matmul covers both */
    Split split;      /* every tensor rank holds all of one that is not split */
    bool by_kv_head;  /* ranks that share a GQA head hold the same part */
    int64_t granule;  /* a part's rows or columns are stored padded to a multiple of this */
    HfLayout in_hf;
    bool is_router;    /* one that is no nn.Linear in transformers, which PEFT and NF4 pass over */
    bool routes;       /* any router, or the gate on a shared expert */
    bool feeds_blocks; /* a linear layer's matrix beside the embedding, which counts as a block's */
    int role;          /* of a block's, its BlockTensor */
    Fp8Role fp8;

    TensorKind kind;
    int adapts; /* the tensor, or its first part, that an adapter's belongs to */
    Storage storage;
    bool with_adapter; /* it came whole with an adapter, and trains when that does */
    bool is_buffer;    /* no parameter, though the files have it: it never trains */
    /* Which of an encoder's heads it belongs to. Files may lack one, which then starts fresh. */
    EncoderHead head;
    bool has_zero_row; /* a table's row for the padding id starts at 0 */
    int64_t zero_row;
} Tensor;

typedef struct {
    Tensor *tensors; /* in unit order */
    int count, units;
    int head;                /* the tensor that gives the logits, which may be the embedding */
    const char *head_module; /* what Hugging Face's files call it, even if it is tied */
    int head_bias;           /* of the logits, or NO_TENSOR */
    const char *prefix;      /* of all names but the head's; a file may leave it out */
    Renaming renamed;
    bool wrappable; /* files may have it as the language_model of a larger one */
} TensorTable;

/* A rectangle of a logical tensor. */
typedef struct {
    int64_t row, column, rows, columns;
} Box;

/* Elements `first` to `first + count` of a box, counted row by row. */
typedef struct {
    Box box;
    int64_t first, count;
} Region;

/* A part of a region that is contiguous in the tensor too. */
typedef struct {
    int64_t offset;   /* in the region */
    int64_t position; /* in the tensor, row by row */
    int64_t count;
} Stretch;

/* The longest stretch from element `offset` of the region, in a tensor `columns` wide. */
Stretch region_stretch(const Region *region, int64_t columns, int64_t offset);

static inline Box tensor_box(const Tensor *tensor) {
    return (Box){0, 0, tensor->rows, tensor->columns};
}

enum { EMBEDDING_UNIT = 0 };

static inline int block_unit(int layer) {
    return layer + 1;
}

static inline int head_unit(const TensorTable *table) {
    return table->units - 1;
}

static inline bool is_block_unit(const TensorTable *table, int unit) {
    return unit != EMBEDDING_UNIT && unit != head_unit(table);
}

/* One of the embedding's that the head uses too: a tied matrix, or an adapter's rows for it. */
static inline bool is_tied_tensor(const TensorTable *table, int index) {
    const Tensor *tensor = &table->tensors[index];
    return tensor->unit == EMBEDDING_UNIT &&
           (tensor->kind == TENSOR_TOKEN_ROWS ? tensor->adapts : index) == table->head;
}

static inline int64_t tensor_elements(const Tensor *tensor) {
    return tensor->rows * tensor->columns;
}

/* Each projection of each expert is a matrix, as is each part of a tensor that files fuse. */
static inline int64_t tensor_matrices(const Tensor *tensor) {
    return tensor->stack ? tensor->stack * (tensor->in_hf.gated ? 2 : 1) : 1;
}

/* The name of a plain tensor's module is that much of its own. */
static inline int tensor_module_length(const Tensor *tensor) {
    return (int)(strrchr(tensor->name, '.') - tensor->name);
}

/* A matrix of a block's linear layer, which LoRA adapts and NF4 stores. */
static inline bool is_block_matrix(const TensorTable *table, const Tensor *tensor) {
    return tensor->kind == TENSOR_PLAIN && tensor->is_matrix && !tensor->in_hf.depthwise &&
           (is_block_unit(table, tensor->unit) || tensor->feeds_blocks);
}

/* One that quantisation and pruning act on. What routes is small, and would send tokens elsewhere.
 */
static inline bool is_compressible(const TensorTable *table, const Tensor *tensor) {
    return is_block_matrix(table, tensor) && !tensor->routes;
}

/* NF4's blocks run over the tensor as a file holds it, and none may cross from one part of a fused
 * tensor to the next. */
static inline bool tensor_fits_nf4(const Tensor *tensor) {
    const Tensor *first = tensor - tensor->in_hf.part;
    for (const Tensor *part = first; part < first + tensor->in_hf.parts; part++)
        if (part->in_hf.parts > 1 && part->in_hf.run * part->columns % NF4_BLOCK != 0)
            return false;
    return true;
}

/* The tensor of that name, or NO_TENSOR. The search begins at `hint`, and goes round. */
int tensor_table_find(const TensorTable *table, const char *name, int hint);
/* Without an adapter's, or buffers. */
int64_t tensor_table_parameters(const TensorTable *table);
/* How many experts a layer has, or 0 in a model that has none. */
int64_t tensor_table_experts(const TensorTable *table);
/* The first compressible tensor whose columns are no multiple of `run`, or NULL. */
const Tensor *tensor_table_find_undivided(const TensorTable *table, int64_t run);
void tensor_table_free(TensorTable *table);
