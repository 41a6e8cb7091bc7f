#include "shard/parallel/context_parallel.h"

#include <stdlib.h>

#include "base/memory.h"

static int64_t common_divisor(int64_t a, int64_t b) {
    return b == 0 ? a : common_divisor(b, a % b);
}

/* Where there are ranks enough, each takes query heads of one KV head only. */
HeadSplit context_split_heads(int64_t heads, int64_t kv_heads, int ranks) {
    int64_t most = divide_up(heads, ranks), group = heads / kv_heads;
    bool within_groups = most <= group && kv_heads * divide_up(group, most) <= ranks;
    int64_t bundle = within_groups ? most : common_divisor(most, group);
    return (HeadSplit){heads, kv_heads, bundle, most / bundle};
}

/* The elements that pass between a rank's run and the heads of another, or of itself. */
static int64_t elements_between(const ContextExchange *exchange, int ranks, int with_tokens,
                                int with_heads) {
    const HeadColumns *row = exchange->row;
    return context_run_of(exchange->tokens, ranks, with_tokens).count *
           packed_width(row, context_share(&row->split, with_heads));
}

static int64_t elements_sent(const ContextExchange *exchange, int ranks, int from, int to) {
    return exchange->direction == TO_HEADS ? elements_between(exchange, ranks, from, to)
                                           : elements_between(exchange, ranks, to, from);
}

int64_t context_bytes_sent(const ContextExchange *exchange, int ranks, int rank) {
    const HeadColumns *row = exchange->row;
    int64_t run = context_run_of(exchange->tokens, ranks, rank).count;
    int64_t own = packed_width(row, context_share(&row->split, rank)),
            all = packed_width(row, head_split_share(&row->split, 0, ranks));
    int64_t elements =
        exchange->direction == TO_HEADS ? run * (all - own) : (exchange->tokens - run) * own;
    return elements * dtype_size(exchange->dtype);
}

static void all_to_all(Collective *group, const ContextExchange *exchange, const void *from,
                       void *to) {
    int64_t *sent = NEW(int64_t, 2 * group->size), *received = sent + group->size;
    for (int peer = 0; peer < group->size; peer++) {
        sent[peer] = elements_sent(exchange, group->size, group->rank, peer);
        received[peer] = elements_sent(exchange, group->size, peer, group->rank);
    }
    collective_all_to_all(group, dtype_size(exchange->dtype), from, sent, to, received);
    free(sent);
}

/* The runs follow each other in the ranks' order, so the side of the heads needs no packing. */
void context_exchange(const Mesh *mesh, const ContextExchange *exchange) {
    Collective *group = mesh->groups[GROUP_CONTEXT];
    Device *device = group->device;
    HeadPacking packing = {.dtype = exchange->dtype,
                           .tokens = context_run(mesh, exchange->tokens).count,
                           .row = *exchange->row,
                           .rows = exchange->by_token,
                           .packed = exchange->packed};
    if (exchange->direction == TO_HEADS) {
        device->backend->pack_heads(device, &packing);
        all_to_all(group, exchange, exchange->packed, exchange->by_head);
    } else {
        all_to_all(group, exchange, exchange->by_head, exchange->packed);
        device->backend->unpack_heads(device, &packing);
    }
}
