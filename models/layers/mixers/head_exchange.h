/* How a mixer's core gets whole sequences under context parallelism.
 *
 * What works on one token at a time runs on the pass's tokens, with all of the tensor rank's heads.
 * The core, which mixes the tokens, runs on all of them, with this context rank's share of those
 * heads. Its inputs are kept only as it reads them, in SAVED_QKV, and their gradient is the
 * scratch's d_qkv. With one context rank both sides are the same buffers, and nothing moves.
 */
#pragma once

#include "models/layers/params.h"
#include "models/layers/pass.h"
#include "shard/parallel/context_parallel.h"

typedef struct {
    int ranks, rank; /* along the context axis */
    HeadColumns inputs, result;
} HeadExchange;

/* `inputs` need have no split. The core's result has `value_size` elements of each query head. */
HeadExchange head_exchange_of(const Mesh *mesh, int64_t heads, int64_t kv_heads, HeadColumns inputs,
                              int64_t value_size);

/* A rank that has heads has the largest share or the smallest. Rank 0 has the largest. */
typedef enum { SHARE_OWN, SHARE_LARGEST, SHARE_SMALLEST } WhichShare;

/* The exchange as a rank with that share has it. */
HeadExchange head_exchange_with(const HeadExchange *exchange, WhichShare which);
/* This rank's. */
HeadShare head_exchange_share(const HeadExchange *exchange);
/* What this rank sends in the two all-to-alls of a pass over a micro-batch of `tokens` in all. Full
 * recomputation is another forward pass, and selective recomputation sends nothing. */
int64_t head_exchange_bytes_sent(const HeadExchange *exchange, DType dtype, int64_t tokens,
                                 bool backward);
/* Raises the sizes of SAVED_QKV and of the exchange's own buffers, alike on all ranks. */
void head_exchange_need_bytes(const HeadExchange *exchange, const PassSize *size,
                              int64_t bytes[SAVED_COUNT]);

/* Of the rows that the core reads. */
int64_t head_exchange_stride(const HeadExchange *exchange);
int64_t head_exchange_column(const HeadExchange *exchange, int part);

/* Where the pass's own tokens have the inputs, or their gradient: [tokens, the inputs' stride]. */
void *head_exchange_rows(const HeadExchange *exchange, const Pass *pass, const BlockBuffers *saved,
                         bool backward);
/* Where the core leaves a result that is to end in `by_token`. */
void *head_exchange_result(const HeadExchange *exchange, const BlockBuffers *saved, void *by_token);

/* These two come before and after the core in a forward pass. */
void head_exchange_send_inputs(const HeadExchange *exchange, const Pass *pass,
                               const BlockBuffers *saved);
void head_exchange_return_result(const HeadExchange *exchange, const Pass *pass,
                                 const BlockBuffers *saved, void *by_token);
/* And these in a backward pass. The first works in place, in the scratch's d_attended. */
void head_exchange_send_gradient(const HeadExchange *exchange, const Pass *pass,
                                 const BlockBuffers *saved, void *d_attended);
void head_exchange_return_gradient(const HeadExchange *exchange, const Pass *pass,
                                   const BlockBuffers *saved);

/* This rank's part of a vector with an element for each query head, and of its gradient. The rest
 * of the gradient is cleared unless it is being added to, so a rank with no heads calls this too.
 */
const void *head_exchange_weight(const HeadExchange *exchange, const Params *params,
                                 const Pass *pass, int tensor);
Gradient head_exchange_open_gradient(const HeadExchange *exchange, const Params *params,
                                     const Pass *pass, int tensor);
