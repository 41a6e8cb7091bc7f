#include "shard/collectives/collective.h"

#include "kernels/span.h"

#ifdef TESSERA_WITH_CPU
extern const CollectiveBackend gloo_backend;
#endif
#ifdef TESSERA_WITH_CUDA
extern const CollectiveBackend nccl_backend;
#endif

static const struct {
    const char *device;
    const CollectiveBackend *backend;
} libraries[] = {
#ifdef TESSERA_WITH_CPU
    {"cpu", &gloo_backend},
#endif
#ifdef TESSERA_WITH_CUDA
    {"cuda", &nccl_backend},
#endif
    {NULL, NULL},
};

Status collective_create(const CollectiveSettings *settings, Collective **collective) {
    const char *device = settings->device->backend->name;
    for (int i = 0; libraries[i].device; i++) {
        if (strcmp(libraries[i].device, device) != 0)
            continue;
        TRY(libraries[i].backend->create(settings, collective));
        **collective = (Collective){.backend = libraries[i].backend,
                                    .device = settings->device,
                                    .stream = settings->stream,
                                    .rank = settings->rank,
                                    .size = settings->size};
        return OK;
    }
    return fail(ERROR_INPUT, "this build has no collectives for the %s device", device);
}

void collective_destroy(Collective *collective) {
    if (collective)
        collective->backend->destroy(collective);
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

void collective_all_reduce(Collective *collective, DType dtype, int64_t count, void *buffer) {
    int64_t part = divide_up(count, collective->size);
    collective->bytes_sent += 2 * (collective->size - 1) * part * dtype_size(dtype);
    begin_span(collective, "all-reduce");
    collective->backend->all_reduce(collective, dtype, count, buffer);
    span_end_at(collective->device, collective->stream);
}
