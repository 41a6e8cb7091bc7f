#include "shard/parallel/tensor_parallel.h"

#include <assert.h>

#include "kernels/span.h"

void tensor_parallel_lay_out(TensorParallel *parallel, const Mesh *mesh, Arena *arena) {
    *parallel = (TensorParallel){.mesh = mesh};
    if (mesh->size[AXIS_TENSOR] == 1)
        return;
    parallel->computed = arena_event(arena, false);
    parallel->exchanged = arena_event(arena, false);
}

void tensor_parallel_exchange(TensorParallel *parallel, const Exchange *exchange) {
    Collective *group = parallel->mesh->groups[GROUP_TENSOR];
    if (!group)
        return;
    Device *device = group->device;
    assert(exchange->beside || !parallel->under_way);
    if (exchange->beside) {
        device->backend->record(device, STREAM_COMPUTE, parallel->computed);
        device->backend->wait(device, STREAM_EXCHANGE, parallel->computed);
        group->stream = STREAM_EXCHANGE;
        parallel->under_way = true;
    }
    void *part = dtype_at(exchange->dtype, exchange->buffer, group->rank * exchange->count);
    if (exchange->kind == EXCHANGE_GATHER)
        collective_all_gather(group, exchange->dtype, exchange->count, part, exchange->buffer);
    else
        collective_reduce_scatter(group, exchange->dtype, exchange->count, exchange->buffer, part);
    group->stream = STREAM_COMPUTE;
}

void tensor_parallel_finish(TensorParallel *parallel) {
    if (!parallel->under_way)
        return;
    Device *device = parallel->mesh->groups[GROUP_TENSOR]->device;
    device->backend->record(device, STREAM_EXCHANGE, parallel->exchanged);
    span_begin(device, COST_COMMUNICATION, "wait for an exchange");
    device->backend->wait(device, STREAM_COMPUTE, parallel->exchanged);
    span_end(device);
    parallel->under_way = false;
}
