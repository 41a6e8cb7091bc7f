/* Collectives on the CPU, as direct exchanges between every pair of ranks. Each rank sums its own
 * part in rank order and in at least fp32, so results repeat bit for bit. */
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cpu/streams.h"
#include "shard/collectives/gloo_link.h"

/* What is received in one round of a reduction, from all peers together. */
#define INBOX_BYTES (4 * MIB)
enum { SUM_RUN = 1024 };

typedef struct {
    Collective base;
    GlooLink *link;
    DeviceWatcher watcher;
    Transfer *transfers; /* [capacity]: the list being run, which a collective needs 2 · size of */
    int capacity;
    char *inbox; /* [size, slot_bytes] */
    int64_t slot_bytes;
} Gloo;

/* `whole` has `total` elements; rank r's part starts at r · count and may be short or empty. */
typedef struct {
    Gloo *gloo;
    DType dtype;
    int64_t count, total;
    void *whole, *part;
    Reduction reduction;
} Call;

static int64_t part_count(const Call *call, int rank) {
    return max64(0, min64(call->count, call->total - rank * call->count));
}

static void *part_in_whole(const Call *call, int rank, int64_t first) {
    return dtype_at(call->dtype, call->whole, rank * call->count + first);
}

static void add_transfer(const Call *call, int *used, int peer, bool sending, void *data,
                         int64_t count) {
    if (count > 0)
        call->gloo->transfers[(*used)++] =
            (Transfer){peer, sending, data, count * dtype_size(call->dtype)};
}

static Status gather(const Call *call) {
    int rank = call->gloo->base.rank, size = call->gloo->base.size, used = 0;
    for (int step = 1; step < size; step++) {
        int from = (rank + size - step) % size;
        add_transfer(call, &used, from, false, part_in_whole(call, from, 0),
                     part_count(call, from));
        add_transfer(call, &used, (rank + step) % size, true, call->part, part_count(call, rank));
    }
    if (call->part != part_in_whole(call, rank, 0))
        memcpy(part_in_whole(call, rank, 0), call->part,
               (size_t)(call->count * dtype_size(call->dtype)));
    return gloo_link_run(call->gloo->link, call->gloo->transfers, used);
}

static const void *term(const Call *call, int rank, int64_t first, int64_t at) {
    const Gloo *gloo = call->gloo;
    return rank == gloo->base.rank
               ? part_in_whole(call, rank, first + at)
               : dtype_at(call->dtype, gloo->inbox + rank * gloo->slot_bytes, at);
}

static void sum_doubles(const Call *call, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        double sum = 0;
        for (int rank = 0; rank < call->gloo->base.size; rank++)
            sum += *(const double *)term(call, rank, first, i);
        ((double *)call->part)[first + i] = sum;
    }
}

static void sum_floats(const Call *call, int64_t first, int64_t count) {
    float sum[SUM_RUN] = {0}, next[SUM_RUN] = {0};
    for (int64_t at = 0; at < count; at += SUM_RUN) {
        int64_t run = min64(SUM_RUN, count - at);
        dtype_to_floats(sum, call->dtype, term(call, 0, first, at), run);
        for (int rank = 1; rank < call->gloo->base.size; rank++) {
            dtype_to_floats(next, call->dtype, term(call, rank, first, at), run);
            for (int i = 0; i < SUM_RUN; i++) /* a fixed length, which compilers vectorise */
                sum[i] += next[i];
        }
        dtype_from_floats(call->dtype, dtype_at(call->dtype, call->part, first + at), sum, run);
    }
}

static void take_largest(const Call *call, int64_t first, int64_t count) {
    float *largest = (float *)call->part + first;
    for (int rank = 0; rank < call->gloo->base.size; rank++) {
        const float *values = term(call, rank, first, 0);
        for (int64_t i = 0; i < count; i++)
            largest[i] = values[i] > largest[i] ? values[i] : largest[i];
    }
}

static Status reduce(const Call *call) {
    Gloo *gloo = call->gloo;
    int rank = gloo->base.rank, size = gloo->base.size;
    int64_t round = gloo->slot_bytes / dtype_size(call->dtype);
    for (int64_t first = 0; first < call->count; first += round) {
        int used = 0;
        int64_t mine = min64(round, part_count(call, rank) - first);
        for (int step = 1; step < size; step++) {
            int from = (rank + size - step) % size, to = (rank + step) % size;
            add_transfer(call, &used, from, false, gloo->inbox + from * gloo->slot_bytes, mine);
            add_transfer(call, &used, to, true, part_in_whole(call, to, first),
                         min64(round, part_count(call, to) - first));
        }
        TRY(gloo_link_run(gloo->link, gloo->transfers, used));
        (call->reduction == REDUCE_MAX ? take_largest
         : call->dtype == DTYPE_F64    ? sum_doubles
                                       : sum_floats)(call, first, mine);
    }
    return OK;
}

static void run_all_gather(void *arguments) {
    const Call *call = arguments;
    device_fail(call->gloo->base.device, gather(call));
}

static void run_reduce_scatter(void *arguments) {
    const Call *call = arguments;
    device_fail(call->gloo->base.device, reduce(call));
}

static void run_all_reduce(void *arguments) {
    const Call *call = arguments;
    Status status = reduce(call);
    device_fail(call->gloo->base.device, status == OK ? gather(call) : status);
}

static void submit(Collective *collective, CpuTask task, Call call) {
    call.gloo = (Gloo *)collective;
    cpu_submit(collective->device, collective->stream, task, &call, sizeof call);
}

static void all_gather(Collective *collective, DType dtype, int64_t count, const void *part,
                       void *whole) {
    submit(collective, run_all_gather,
           (Call){NULL, dtype, count, count * collective->size, whole, (void *)part, REDUCE_SUM});
}

static void reduce_scatter(Collective *collective, DType dtype, int64_t count, const void *whole,
                           void *part) {
    submit(collective, run_reduce_scatter,
           (Call){NULL, dtype, count, count * collective->size, (void *)whole, part, REDUCE_SUM});
}

static void all_reduce(Collective *collective, Reduction reduction, DType dtype, int64_t count,
                       void *buffer) {
    int64_t share = divide_up(count, collective->size);
    submit(collective, run_all_reduce,
           (Call){NULL, dtype, share, count, buffer,
                  dtype_at(dtype, buffer, collective->rank * share), reduction});
}

/* A list does not fit in a task, and a copy on the heap would be lost when a failed device drops
 * its tasks. So one task carries each entry to the stream's thread, and a last one runs them all.
 */
typedef struct {
    Gloo *gloo;
    int index; /* of the entry; in the last task, the number of entries */
    Transfer transfer;
} ListEntry;

static void run_store_entry(void *arguments) {
    const ListEntry *entry = arguments;
    Gloo *gloo = entry->gloo;
    if (entry->index == gloo->capacity) {
        gloo->capacity *= 2;
        gloo->transfers = memory_resize(gloo->transfers, gloo->capacity, sizeof(Transfer));
    }
    gloo->transfers[entry->index] = entry->transfer;
}

static void run_list(void *arguments) {
    const ListEntry *end = arguments;
    Gloo *gloo = end->gloo;
    device_fail(gloo->base.device, gloo_link_run(gloo->link, gloo->transfers, end->index));
}

static void transfer(Collective *collective, const Transfer *transfers, int count) {
    ListEntry entry = {.gloo = (Gloo *)collective};
    for (int i = 0; i < count; i++) {
        if (transfers[i].bytes == 0)
            continue;
        entry.transfer = transfers[i];
        cpu_submit(collective->device, collective->stream, run_store_entry, &entry, sizeof entry);
        entry.index++;
    }
    cpu_submit(collective->device, collective->stream, run_list, &entry, sizeof entry);
}

static void interrupt(void *link) {
    gloo_link_abort(link);
}

static Status create(const CollectiveSettings *settings, Collective **collective) {
    GlooLink *link;
    TRY(gloo_link_open(settings, &link));
    Gloo *gloo = NEW(Gloo, 1);
    gloo->link = link;
    gloo->capacity = 2 * settings->size;
    gloo->transfers = NEW(Transfer, gloo->capacity);
    gloo->slot_bytes = round_up(INBOX_BYTES / settings->size, 64);
    gloo->inbox = NEW(char, settings->size * gloo->slot_bytes);
    gloo->watcher = (DeviceWatcher){.interrupt = interrupt, .context = link};
    device_watch(settings->device, &gloo->watcher);
    *collective = &gloo->base;
    return OK;
}

static void destroy(Collective *collective) {
    Gloo *gloo = (Gloo *)collective;
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        cpu_drain(collective->device, stream);
    device_unwatch(collective->device, &gloo->watcher);
    gloo_link_close(gloo->link);
    free(gloo->transfers);
    free(gloo->inbox);
    free(gloo);
}

const CollectiveBackend gloo_backend = {.create = create,
                                        .destroy = destroy,
                                        .all_gather = all_gather,
                                        .reduce_scatter = reduce_scatter,
                                        .all_reduce = all_reduce,
                                        .transfer = transfer};
