/* The routed experts' MLPs under expert parallelism, a round of the exchange at a time:
 *
 *     exchange   [out 0][out 1]   [back 0][out 2] [back 1]   [back 2]
 *     compute           [  MLP 0  ][    MLP 1    ][  MLP 2  ]
 *
 * A block keeps the inputs and first results of its first few rounds, which hold a little more than
 * a balanced load. The backward pass has any further round sent and computed again, with the same
 * bits. So an uneven routing takes time, and no routing takes more memory.
 */
#pragma once

#include "models/layers/experts/expert_mlp.h"

/* One layer's work on this rank. */
typedef struct {
    const ExpertMlp *mlp;
    const Params *params;
    const Pass *pass;
    const int32_t *counts; /* as a Round has them */
    const BlockBuffers *saved;
} ExpertRounds;

/* In these two, `rows` is the most that a rank sends in a layer. */
void expert_rounds_need_bytes(const ExpertMlp *mlp, DType dtype, int64_t rows,
                              int64_t bytes[SAVED_COUNT]);
void expert_rounds_lay_out(RoundScratch *scratch, const ModelConfig *config, const Mesh *mesh,
                           DType dtype, int64_t rows, bool backward, Arena *arena);

/* Replaces this rank's sorted inputs in SAVED_EXPERT_OUTPUT with their experts' outputs. */
void expert_rounds_forward(const ExpertRounds *work);
/* Whether the backward pass needs those inputs again. */
bool expert_rounds_overflow(const ExpertRounds *work);
/* Replaces the outputs' gradients there with the inputs'. */
void expert_rounds_backward(const ExpertRounds *work, const void *inputs);
