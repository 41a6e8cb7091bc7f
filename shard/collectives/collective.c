#include "shard/collectives/collective.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/span.h"

void collective_destroy(Collective *collective) {
    if (!collective)
        return;
    free(collective->all_to_all);
    collective->backend->destroy(collective);
}

Status collective_register(Collective *collective, void *buffer, int64_t bytes) {
    const CollectiveBackend *backend = collective->backend;
    return backend->add_buffer ? backend->add_buffer(collective, buffer, bytes) : OK;
}

void collective_unregister(Collective *collective) {
    if (collective->backend->drop_buffers)
        collective->backend->drop_buffers(collective);
}

static void begin_span(const Collective *collective, const char *name) {
    span_begin_at(collective->device, collective->stream,
                  (WorkSpan){COST_COMMUNICATION, name, NO_INDEX});
}

void collective_all_gather(Collective *collective, DType dtype, int64_t count, const void *part,
                           void *whole) {
    collective->bytes_sent += (collective->size - 1) * count * dtype_size(dtype);
    begin_span(collective, "all-gather");
    collective->backend->all_gather(collective, dtype, count, part, whole);
    span_end_at(collective->device, collective->stream);
}

void collective_reduce_scatter(Collective *collective, DType dtype, int64_t count,
                               const void *whole, void *part) {
    collective->bytes_sent += (collective->size - 1) * count * dtype_size(dtype);
    begin_span(collective, "reduce-scatter");
    collective->backend->reduce_scatter(collective, dtype, count, whole, part);
    span_end_at(collective->device, collective->stream);
}

static void all_reduce(Collective *collective, Reduction reduction, DType dtype, int64_t count,
                       void *buffer) {
    int64_t part = divide_up(count, collective->size);
    collective->bytes_sent += 2 * (collective->size - 1) * part * dtype_size(dtype);
    begin_span(collective, "all-reduce");
    collective->backend->all_reduce(collective, reduction, dtype, count, buffer);
    span_end_at(collective->device, collective->stream);
}

void collective_all_reduce(Collective *collective, DType dtype, int64_t count, void *buffer) {
    all_reduce(collective, REDUCE_SUM, dtype, count, buffer);
}

void collective_all_max(Collective *collective, int64_t count, float *buffer) {
    all_reduce(collective, REDUCE_MAX, DTYPE_F32, count, buffer);
}

static void queue_transfers(Collective *collective, const Transfer *transfers, int count) {
    for (int i = 0; i < count; i++) {
        int peer = transfers[i].peer;
        assert(peer >= 0 && peer < collective->size && peer != collective->rank);
        assert(transfers[i].bytes >= 0);
        collective->bytes_sent += transfers[i].sending ? transfers[i].bytes : 0;
    }
    collective->backend->transfer(collective, transfers, count);
}

void collective_transfer(Collective *collective, const Transfer *transfers, int count) {
    int sends = 0;
    for (int i = 0; i < count; i++)
        sends += transfers[i].sending;
    begin_span(collective, sends == count ? "send" : sends == 0 ? "receive" : "send-receive");
    queue_transfers(collective, transfers, count);
    span_end_at(collective->device, collective->stream);
}

void collective_all_to_all(Collective *collective, int64_t row_bytes, const void *sent,
                           const int64_t *sent_rows, void *received, const int64_t *received_rows) {
    Device *device = collective->device;
    if (!collective->all_to_all)
        collective->all_to_all = NEW(Transfer, 2 * collective->size);
    begin_span(collective, "all-to-all");
    const char *from = sent;
    char *to = received;
    int count = 0;
    for (int peer = 0; peer < collective->size; peer++) {
        int64_t sent_bytes = row_bytes * (sent_rows ? sent_rows[peer] : 1);
        int64_t received_bytes = row_bytes * (received_rows ? received_rows[peer] : 1);
        assert(peer != collective->rank || sent_bytes == received_bytes);
        if (peer != collective->rank) {
            collective->all_to_all[count++] = transfer_receive(peer, to, received_bytes);
            collective->all_to_all[count++] = transfer_send(peer, from, sent_bytes);
        } else if (sent_bytes > 0) {
            device->backend->copy(device, collective->stream,
                                  &(Copy){COPY_ON_DEVICE, to, from, sent_bytes});
        }
        from += sent_bytes;
        to += received_bytes;
    }
    queue_transfers(collective, collective->all_to_all, count);
    span_end_at(device, collective->stream);
}
