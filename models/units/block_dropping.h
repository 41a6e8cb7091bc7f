/* The passes of every block over a micro-batch that drops tokens.
 *
 * An inner block runs on its kept tokens alone, and the others pass it as they are. The residual
 * stream, which has them all, stays in the scratch meanwhile. An encoder's block begins with the
 * norm that ends the layer below, so that norm takes the tokens which that layer has kept.
 */
#pragma once

#include "models/units/block.h"

/* Raises the sizes of the saved activations to what that adds, after block_need_bytes(). */
void dropping_block_need_bytes(const Block *block, int64_t bytes[SAVED_COUNT]);

/* As block_forward() and block_backward(). */
Hidden dropping_block_forward(const Block *block, const Params *params, const Pass *pass,
                              Hidden hidden);
void *dropping_block_backward(const Block *block, const Params *params, const Pass *pass,
                              Recompute recompute, void *d_hidden);
