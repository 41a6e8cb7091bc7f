/* Makes a matrix nearly orthogonal, by the Newton-Schulz iteration of torch.optim.Muon, and with
 * its roundings to bf16 whatever the run's precision. It is queued on STREAM_COMPUTE. */
#pragma once

#include "engine/train/optimizers/matrix_exchange.h"

/* Each takes two matmuls with the matrix, and one between squares of its short side. */
enum { NEWTON_SCHULZ_ITERATIONS = 5 };

typedef struct {
    Device *device;
    float *product; /* as large as any matrix */
    Bf16 *gram;     /* the square of any matrix's short side */
    Measures *norm;
} NewtonSchulz;

/* For the matrices of that exchange. */
NewtonSchulz newton_schulz_lay_out(const MatrixExchange *exchange, Arena *arena);
/* In place. */
void newton_schulz_run(const NewtonSchulz *scratch, const OwnedMatrix *matrix);
