/* The decoder: its units in order. There is no autograd; each has a backward pass of its own. */
#pragma once

#include "models/units/block.h"
#include "models/units/head.h"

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

/* The table alone. */
void model_tensors(const ModelConfig *config, TensorTable *table);
