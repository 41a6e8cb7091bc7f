/* All-gather, reduce-scatter and all-reduce: their rules and their arithmetic. */
#include <stdlib.h>

#include "base/dtype.h"
#include "tests/sim/core/memory.h"
#include "tests/sim/core/poison.h"
#include "tests/sim/core/races.h"
#include "tests/sim/nccl/communicator.h"

/* On a non-blocking communicator, the first call and every so many after return ncclInProgress. */
enum { IN_PROGRESS_PERIOD = 16 };

static const struct {
    const char *input, *output;
} NAMES[] = {
    [SIM_ALL_GATHER] = {"an all-gather's input", "an all-gather's output"},
    [SIM_REDUCE_SCATTER] = {"a reduce-scatter's input", "a reduce-scatter's output"},
    [SIM_ALL_REDUCE] = {"an all-reduce's input", "an all-reduce's output"},
};

/* A collective as the caller asks for it. */
typedef struct {
    SimCallKind kind;
    const void *in;
    void *out;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t reduction;
} Request;

typedef struct {
    SimCall call;
    int rank, size;
    DType dtype;
    const void *in;
    void *out;
    bool corrupt, takes_largest;
} Collective;

typedef struct {
    SimOperation operation; /* with a transfer for each rank */
    Collective collective;
    char *received; /* [ranks, count], once started */
} Work;

static SimRange input_of(const Collective *collective) {
    int parts = collective->call.kind == SIM_REDUCE_SCATTER ? collective->size : 1;
    return sim_range(collective->in, parts * sim_call_bytes(&collective->call));
}

static SimRange output_of(const Collective *collective) {
    int parts = collective->call.kind == SIM_ALL_GATHER ? collective->size : 1;
    return sim_range(collective->out, parts * sim_call_bytes(&collective->call));
}

/* What `rank` needs of this rank's input. */
static char *input_for(const Collective *collective, int rank) {
    int64_t part = collective->call.kind == SIM_REDUCE_SCATTER ? rank : 0;
    return (char *)collective->in + part * sim_call_bytes(&collective->call);
}

/* Like a ring, this rounds to the type after every term. */
static void add(DType dtype, int64_t count, void *sum, const void *term) {
    if (dtype == DTYPE_F64)
        for (int64_t i = 0; i < count; i++)
            ((double *)sum)[i] += ((const double *)term)[i];
    else if (dtype == DTYPE_F32)
        for (int64_t i = 0; i < count; i++)
            ((float *)sum)[i] += ((const float *)term)[i];
    else
        for (int64_t i = 0; i < count; i++)
            dtype_set(dtype, sum, i, dtype_get(dtype, sum, i) + dtype_get(dtype, term, i));
}

static void keep_largest(int64_t count, float *largest, const float *values) {
    for (int64_t i = 0; i < count; i++)
        largest[i] = values[i] > largest[i] ? values[i] : largest[i];
}

static void spoil(DType dtype, void *element) {
    if (dtype == DTYPE_F64)
        *(double *)element = sim_fault_spoil(*(double *)element);
    else
        dtype_set(dtype, element, 0, (float)sim_fault_spoil(dtype_get(dtype, element, 0)));
}

/* `parts` is [ranks, count], and lacks this rank's. */
static void combine(const Collective *collective, char *parts) {
    DType dtype = collective->dtype;
    int64_t bytes = sim_call_bytes(&collective->call), out_bytes = output_of(collective).bytes;
    memcpy(parts + collective->rank * bytes, input_for(collective, collective->rank), bytes);
    for (int rank = 1; rank < collective->size && collective->call.kind != SIM_ALL_GATHER; rank++)
        if (collective->takes_largest)
            keep_largest(collective->call.count, (float *)parts, (float *)(parts + rank * bytes));
        else
            add(dtype, collective->call.count, parts, parts + rank * bytes);
    if (collective->corrupt)
        spoil(dtype, parts + out_bytes - dtype_size(dtype));
    memcpy(collective->out, parts, out_bytes);
}

static void make_room_to_receive(Work *work) {
    int64_t bytes = sim_call_bytes(&work->collective.call);
    work->received = sim_reallocate(NULL, work->collective.size * bytes);
    for (int rank = 0; rank < work->collective.size; rank++)
        work->operation.transfers[rank].in.data = work->received + rank * bytes;
}

static bool run_collective(void *payload) {
    Work *work = payload;
    ncclComm_t communicator = work->operation.communicator;
    if (communicator->phase == SIM_CLOSED) {
        sim_poison(work->collective.out, output_of(&work->collective).bytes);
    } else {
        if (!work->received)
            make_room_to_receive(work);
        if (!sim_links_transfer(&work->operation))
            return false;
        combine(&work->collective, work->received);
    }
    free(work->received);
    communicator->head = work->operation.next;
    return true;
}

/* The buffers are disjoint, or the smaller is exactly this rank's part of the larger. */
static void check_buffers(const Collective *collective) {
    const char *function = sim_call_name(collective->call.kind);
    SimRange in = input_of(collective), out = output_of(collective);
    sim_memory_require_device(function, "the input", in.start, in.bytes);
    sim_memory_require_device(function, "the output", out.start, out.bytes);
    if (((uintptr_t)in.start | (uintptr_t)out.start) % dtype_size(collective->dtype))
        sim_fatal("%s: a buffer is not aligned to its type", function);

    int64_t offset = collective->rank * sim_call_bytes(&collective->call);
    int64_t in_place = collective->call.kind == SIM_ALL_GATHER       ? offset
                       : collective->call.kind == SIM_REDUCE_SCATTER ? -offset
                                                                     : 0;
    if (sim_ranges_overlap(in, out) && in.start - out.start != in_place)
        sim_fatal("%s: the buffers overlap, but not as the in-place form requires", function);
}

/* NVLS works at one offset into all ranks' whole buffers. */
static void note_registration(Collective *collective, ncclComm_t communicator) {
    SimRange in = input_of(collective), out = output_of(collective);
    const SimRegistration *of_in = sim_registration_find(communicator, in.start, in.bytes),
                          *of_out = sim_registration_find(communicator, out.start, out.bytes);
    collective->call.registered =
        (of_in ? SIM_INPUT_REGISTERED : 0) | (of_out ? SIM_OUTPUT_REGISTERED : 0);
    if (of_in && of_out)
        collective->call.offset =
            in.bytes > out.bytes ? in.start - of_in->start : out.start - of_out->start;
}

static void queue(const Collective *collective, ncclComm_t communicator, SimStream *stream) {
    int kind = collective->call.kind;
    int64_t bytes = sim_call_bytes(&collective->call);
    SimTransfer *transfers = sim_allocate(collective->size * sizeof *transfers);
    for (int rank = 0; rank < collective->size; rank++)
        transfers[rank] = (SimTransfer){
            .peer = rank,
            .socket = rank == collective->rank ? NULL : &communicator->links[rank].socket,
            .out = {.call = collective->call, .data = input_for(collective, rank), .bytes = bytes},
            .in = {.bytes = bytes},
        };
    Work *work = sim_operation_add(communicator, stream, run_collective, sizeof *work, transfers,
                                   collective->size);
    work->collective = *collective;
    free(transfers);

    sim_races_read(stream, NAMES[kind].input, input_of(collective));
    sim_races_write(stream, NAMES[kind].output, output_of(collective));
    sim_stream_label(stream, (SimLabel){SIM_WORK_COMMUNICATES, sim_call_name(kind),
                                        input_of(collective).bytes + output_of(collective).bytes});
    sim_stream_note(stream, (SimNcclNote){communicator->max_ctas,
                                          collective->call.registered == SIM_ALL_REGISTERED});
    sim_streams_advance();
}

static DType dtype_of(const char *function, const Request *request) {
    if (request->reduction != ncclSum &&
        (request->reduction != ncclMax || request->type != ncclFloat32))
        sim_fatal("%s: only sums, and maxima of floats, are modelled", function);
    switch (request->type) {
    case ncclFloat32: return DTYPE_F32;
    case ncclBfloat16: return DTYPE_BF16;
    case ncclFloat16: return DTYPE_F16;
    case ncclFloat64: return DTYPE_F64;
    default: sim_fatal("%s: type %d is not modelled", function, request->type);
    }
}

static ncclResult_t start(const Request *request, ncclComm_t communicator, cudaStream_t handle) {
    const char *function = sim_call_name(request->kind);
    if (sim_group_is_open())
        sim_fatal("%s: a collective within a group is not modelled", function);
    SimStream *stream;
    ncclResult_t result = sim_operation_check(function, communicator, handle, &stream);
    if (result || request->count == 0)
        return result;

    Collective collective = {
        .call = {.kind = request->kind, .type = request->type, .count = (int64_t)request->count},
        .rank = communicator->rank,
        .size = communicator->size,
        .dtype = dtype_of(function, request),
        .in = request->in,
        .out = request->out,
        .corrupt = sim_fault_corrupts(function),
        .takes_largest = request->reduction == ncclMax,
    };
    check_buffers(&collective);
    note_registration(&collective, communicator);
    queue(&collective, communicator, stream);
    if (communicator->blocking || communicator->calls++ % IN_PROGRESS_PERIOD != 0)
        return ncclSuccess;
    return sim_operation_hold(function, communicator);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    SIM_LIBRARY_CALL(ncclSystemError);
    Request request = {SIM_ALL_GATHER, sendbuff, recvbuff, sendcount, datatype, ncclSum};
    return start(&request, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    SIM_LIBRARY_CALL(ncclSystemError);
    Request request = {SIM_REDUCE_SCATTER, sendbuff, recvbuff, recvcount, datatype, op};
    return start(&request, comm, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    SIM_LIBRARY_CALL(ncclSystemError);
    Request request = {SIM_ALL_REDUCE, sendbuff, recvbuff, count, datatype, op};
    return start(&request, comm, stream);
}
