#include "shard/cluster/host_share.h"

#include <stdlib.h>

#include "base/memory.h"
#include "shard/cluster/agreement.h"

typedef struct {
    HostLimit limit;
    int rank;
} Claim;

static int by_limit(const void *one, const void *other) {
    uint64_t a = ((const Claim *)one)->limit.id, b = ((const Claim *)other)->limit.id;
    return (a > b) - (a < b);
}

static void divide(const HostLimits *limits, int ranks, int64_t *shares) {
    Claim *claims = NEW(Claim, (int64_t)ranks * MAX_HOST_LIMITS);
    int count = 0;
    for (int rank = 0; rank < ranks; rank++) {
        shares[rank] = INT64_MAX;
        for (int i = 0; i < min64(limits[rank].count, MAX_HOST_LIMITS); i++)
            claims[count++] = (Claim){limits[rank].items[i], rank};
    }
    qsort(claims, (size_t)count, sizeof *claims, by_limit);
    for (int first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && by_limit(&claims[first], &claims[end]) == 0;)
            end++;
        for (const Claim *claim = claims + first; claim < claims + end; claim++)
            shares[claim->rank] =
                min64(shares[claim->rank], claim->limit.available / (end - first));
    }
    free(claims);
}

Status host_share(Control *control, HostLimits limits, int64_t *share) {
    const Membership *self = control_membership(control);
    HostLimits *all = NEW(HostLimits, self->rank == 0 ? self->size : 0);
    int64_t *shares = NEW(int64_t, self->size);
    Status status;
    TRY_OR_DONE(agree_gather(control, "the host's limits", &limits, sizeof limits, all));
    if (self->rank == 0)
        divide(all, self->size, shares);
    TRY_OR_DONE(agree_broadcast(control, "the host's limits", shares,
                                self->size * (int64_t)sizeof *shares));
    *share = shares[self->rank];
done:
    free(all);
    free(shares);
    return status;
}
