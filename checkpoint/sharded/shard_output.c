#include "checkpoint/sharded/shard_output.h"

#include <omp.h>
#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/sharded/footer.h"

_Static_assert((int)FRAME_ELEMENTS == (int)STATE_CHUNK,
               "on one layout, a load asks for whole frames");

/* The part of a piece that this rank saves. */
static Piece own_part(const Layout *layout, const Piece *piece) {
    const Placement *placement = &layout->placements[piece->tensor];
    int64_t holders = layout->copies * placement->replicas;
    int64_t holder = layout->copy * placement->replicas + placement->replica;
    int64_t first = piece->region.count * holder / holders;
    return piece_slice(piece, first, piece->region.count * (holder + 1) / holders - first);
}

static void list_frames(ShardOutput *output, const State *state) {
    int64_t offsets = output->count;
    for (int i = 0; i < state->layout->piece_count; i++) {
        Piece part = own_part(state->layout, &state->layout->pieces[i]);
        for (int64_t skip = 0; skip < part.region.count; skip += FRAME_ELEMENTS) {
            Piece frame = piece_slice(&part, skip, min64(FRAME_ELEMENTS, part.region.count - skip));
            for (int slot = 0; slot < state_saved_slots(state); slot++) {
                APPEND(output->records, output->count) =
                    (FrameRecord){.tensor = frame.tensor,
                                  .slot = slot,
                                  .dtype = state->slots[slot].dtype,
                                  .region = frame.region};
                APPEND(output->state_offsets, offsets) = frame.offset;
            }
        }
    }
}

/* A bound that is the same on every rank, so that all plan alike. */
static int64_t buffer_bytes(const State *state, bool snapshot) {
    const Layout *layout = state->layout;
    int64_t elements =
        state_saved_slots(state) * (layout->size / layout->copies + layout->table->count);
    if (!snapshot)
        elements = min64(elements, 2 * (int64_t)state->settings.threads * FRAME_ELEMENTS);
    return elements * dtype_size(state->slots[STATE_MASTER].dtype);
}

static bool is_saved(const ParamGroup *group) {
    return group->state.settings.storage == STORAGE_OWN;
}

/* zstd makes what it cannot compress less than 1% longer, and each frame has a record. */
static int64_t max_file_bytes(const ParamGroup *groups, int group_count) {
    int64_t bytes = 0;
    for (int i = 0; i < group_count; i++)
        if (is_saved(&groups[i]))
            bytes += buffer_bytes(&groups[i].state, true);
    return bytes + bytes / 32;
}

void shard_output_lay_out(ShardOutput *output, const ParamGroup *groups, int group_count,
                          bool snapshot, Arena *arena) {
    int threads = groups->state.settings.threads;
    *output = (ShardOutput){.groups = groups,
                            .device = arena->device,
                            .threads = threads,
                            .is_snapshot = snapshot,
                            .max_bytes = max_file_bytes(groups, group_count)};
    for (int i = 0; i < group_count; i++)
        if (is_saved(&groups[i]))
            output->capacity += buffer_bytes(&groups[i].state, snapshot);
    output->buffer = arena_take(arena, MEMORY_HOST, PURPOSE_CHECKPOINT, output->capacity);
    arena_allow(arena, MEMORY_HOST, PURPOSE_CHECKPOINT, threads * CODEC_BYTES);
    if (!arena->device)
        return;
    for (int i = 0; i < group_count; i++)
        if (is_saved(&groups[i]))
            list_frames(output, &groups[i].state);
    output->buffer_offsets = NEW(int64_t, output->count);
    output->codecs = NEW(Codec, threads);
    for (int i = 0; i < threads; i++)
        codec_init(&output->codecs[i]);
}

void shard_output_free(ShardOutput *output) {
    for (int i = 0; output->codecs && i < output->threads; i++)
        codec_free(&output->codecs[i]);
    free(output->codecs);
    free(output->records);
    free(output->state_offsets);
    free(output->buffer_offsets);
    *output = (ShardOutput){0};
}

static Status fill_buffer(ShardOutput *output) {
    for (int64_t used = 0; output->buffered < output->count; output->buffered++) {
        const FrameRecord *record = &output->records[output->buffered];
        int64_t bytes = record->region.count * dtype_size((DType)record->dtype);
        if (used + bytes > output->capacity)
            break;
        int group = output->groups->layout.table->tensors[record->tensor].group;
        state_read(&output->groups[group].state, (int)record->slot,
                   output->state_offsets[output->buffered], record->region.count,
                   output->buffer + used);
        output->buffer_offsets[output->buffered] = used;
        used += bytes;
    }
    return device_wait_stream(output->device, STREAM_COMPUTE);
}

Status shard_output_begin(ShardOutput *output) {
    output->buffered = output->written = 0;
    return fill_buffer(output);
}

/* Threads compress in any order and write in the frames' order, so the file's bytes repeat. */
static Status write_buffer(ShardOutput *output, File *file) {
    Failure failure = {0};
    bool failed = false;
#pragma omp parallel for ordered schedule(dynamic) num_threads(output->threads)
    for (int64_t i = output->written; i < output->buffered; i++) {
        Codec *codec = &output->codecs[omp_get_thread_num()];
        FrameRecord *record = &output->records[i];
        if (__atomic_load_n(&failed, __ATOMIC_RELAXED))
            continue;
        Status status = codec_encode(codec, output->buffer + output->buffer_offsets[i], record);
#pragma omp ordered
        {
            record->offset = file->bytes;
            if (status == OK && failure.status == OK)
                status = file_append(file, codec->packed, record->bytes);
            if (status == OK && failure.status == OK)
                status = file_write_behind(file);
            if (status == OK && device_failed(output->device))
                status = fail(ERROR_PEER, "the job has failed");
            failure_keep(&failure, status);
            __atomic_store_n(&failed, failure.status != OK, __ATOMIC_RELAXED);
        }
    }
    output->written = output->buffered;
    return failure_raise(&failure);
}

static Status write_file(ShardOutput *output, const char *path, ShardSummary *summary) {
    Status status;
    File file;
    TRY(file_create(path, &file));
    file_expect(&file, output->max_bytes);
    TRY_OR_DONE(write_buffer(output, &file));
    while (output->written < output->count) {
        TRY_OR_DONE(fill_buffer(output));
        TRY_OR_DONE(write_buffer(output, &file));
    }
    TRY_OR_DONE(footer_write(&file, output->records, output->count, summary));
    status = file_finish(&file);
done:
    file_close(&file);
    return status;
}

Status shard_output_write(ShardOutput *output, const char *path, ShardSummary *summary) {
    Status status = write_file(output, path, summary);
    for (int tries = 0; remote_write_again(&status, &tries);) {
        output->written = 0;
        if (!output->is_snapshot) /* then training has waited, and the state is as it was */
            TRY(shard_output_begin(output));
        status = write_file(output, path, summary);
    }
    return status;
}
