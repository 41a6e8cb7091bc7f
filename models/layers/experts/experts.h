/* A mixture of experts. */
#pragma once

#include "models/layers/block_scope.h"
#include "models/layers/feed_forward.h"

typedef struct {
    ExpertSpec spec;
    Linear router;
    int gate_up, down;
} Experts;

Experts experts_declare(const BlockScope *scope, const LayerSpec *spec);
