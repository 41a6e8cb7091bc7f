/* The decoder: its units in order. There is no autograd; each has a backward pass of its own. */
#pragma once

#include "models/units/block.h"
#include "models/units/head.h"
#include "shard/parallel/stages.h"

typedef struct {
    Embedding embedding;
    Block *blocks;
    int layers;
    Head head;
} Decoder;

/* Makes the units for this rank, and the table of their tensors, which is the same on any mesh. */
void decoder_declare(Decoder *decoder, const ModelConfig *config, const Mesh *mesh,
                     TensorTable *table);
void decoder_free(Decoder *decoder);

/* Tells the units where a pipeline cuts them apart. A tied head then finds its matrix, a copy, in
 * its own unit. */
void decoder_cut(Decoder *decoder, const Stages *stages);

/* The layers that one of the loans of keys and values spans. Without such a loan, it is all 0. */
typedef struct {
    int lender, last_borrower;
    const AttentionSpec *spec; /* the lender's */
} KvLoan;

KvLoan decoder_loan(const Decoder *decoder, int loan);

/* The table alone. */
void model_tensors(const ModelConfig *config, TensorTable *table);
