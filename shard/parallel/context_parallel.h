/* Context parallelism's all-to-all, which trades tokens for heads and back (DeepSpeed-Ulysses).
 *
 * On one side a rank has its run of the tokens, with all the heads. On the other it has all the
 * tokens, with its share of the heads, which may be none. A KV head goes to every rank that has one
 * of its query heads, and on the way back its copies are summed in fp32, in a fixed order.
 *
 * Each way is one operation and one all-to-all over GROUP_CONTEXT, in the compute stream's order.
 * Every rank of the group makes the same calls.
 */
#pragma once

#include "shard/parallel/context_run.h"

/* Gives no rank more than ⌈heads / ranks⌉ query heads, and copies KV heads only where a rank's
 * query heads would otherwise have none, or have them unevenly. */
HeadSplit context_split_heads(int64_t heads, int64_t kv_heads, int ranks);

static inline HeadShare context_share(const HeadSplit *split, int rank) {
    return head_split_share(split, rank, rank + 1);
}

typedef enum { TO_HEADS, TO_TOKENS } ContextDirection;

typedef struct {
    ContextDirection direction;
    DType dtype;
    int64_t tokens; /* of all ranks */
    const HeadColumns *row;
    void *by_token; /* [this rank's run, the row's stride] */
    void *by_head;  /* [tokens, this rank's packed width]; may be by_token */
    void *packed;   /* scratch: [this rank's run, the packed widths of all ranks] */
} ContextExchange;

void context_exchange(const Mesh *mesh, const ContextExchange *exchange);
/* What a rank sends in it. The buffers are not looked at. */
int64_t context_bytes_sent(const ContextExchange *exchange, int ranks, int rank);
