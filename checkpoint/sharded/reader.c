#include "checkpoint/sharded/reader.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "checkpoint/sharded/footer.h"
#include "checkpoint/sharded/manifest_model.h"

/* Tensors are known by name, so the table's order is free to change. */
static int table_index(const Checkpoint *checkpoint, int64_t listed) {
    const json_t *entry =
        listed < 0
            ? NULL
            : json_array_get(json_object_get(checkpoint->manifest, "tensors"), (size_t)listed);
    const char *name = json_string_value(json_object_get(entry, "name"));
    return name ? tensor_table_find(&checkpoint->table, name, (int)listed) : NO_TENSOR;
}

/* A tensor that the manifest leaves out, or gives no valid list, is found to lack its frames. */
static void index_slots(Checkpoint *checkpoint) {
    const json_t *listed = json_object_get(checkpoint->manifest, "tensors");
    checkpoint->slots = NEW(SlotNames, checkpoint->table.count);
    for (size_t i = 0; i < json_array_size(listed); i++) {
        int index = table_index(checkpoint, (int64_t)i);
        if (index >= 0)
            checkpoint->slots[index] = manifest_slots(json_array_get(listed, i));
    }
}

Status checkpoint_open(const char *folder, Checkpoint *checkpoint) {
    *checkpoint = (Checkpoint){.folder = path_format("%s", folder)};
    Path manifest = path_join(folder, MANIFEST_NAME);
    TRY(file_open(manifest.text, &checkpoint->pin));
    /* Retention holds the lock only while it renames the folder, after which the read below fails.
     */
    for (int i = 0; i < 500 && file_lock(checkpoint->pin.descriptor, false) == LOCK_BUSY; i++)
        clock_sleep(0.01);
    TRY(manifest_read(folder, &checkpoint->manifest, &checkpoint->too_new));
    Status status =
        json_need_integer(checkpoint->manifest, "step", 0, (int64_t)1 << 40, &checkpoint->step);
    if (status == OK)
        status = manifest_model_read(checkpoint->manifest, &checkpoint->config, &checkpoint->table);
    if (status == OK)
        status = error_context(manifest_compression_read(checkpoint->manifest, &checkpoint->table,
                                                         &checkpoint->compressed),
                               COMPRESSION_KEY);
    if (status == OK)
        index_slots(checkpoint);
    return error_context(status, "%s", manifest.text);
}

void checkpoint_close(Checkpoint *checkpoint) {
    for (int i = 0; i < checkpoint->cursor_count; i++)
        cursor_free(&checkpoint->cursors[i]);
    free(checkpoint->cursors);
    free(checkpoint->slots);
    free(checkpoint->frames);
    free(checkpoint->starts);
    tensor_table_free(&checkpoint->table);
    json_decref(checkpoint->manifest);
    file_close(&checkpoint->pin);
    *checkpoint = (Checkpoint){0};
}

static bool is_within(int64_t first, int64_t count, int64_t size) {
    return first >= 0 && count >= 1 && first < size && count <= size - first;
}

static bool is_valid(const Checkpoint *checkpoint, const FrameRecord *record) {
    if (record->tensor < 0 || record->slot < 0 ||
        record->slot >= checkpoint->slots[record->tensor].count || record->dtype < DTYPE_F32 ||
        record->dtype > DTYPE_F16)
        return false;
    const Tensor *tensor = &checkpoint->table.tensors[record->tensor];
    const Region *region = &record->region;
    return is_within(region->box.row, region->box.rows, tensor->rows) &&
           is_within(region->box.column, region->box.columns, tensor->columns) &&
           is_within(region->first, region->count, region->box.rows * region->box.columns) &&
           region->count <= FRAME_ELEMENTS;
}

static Status index_shard(Checkpoint *checkpoint, int shard) {
    ShardSummary summary;
    TRY(error_context(manifest_shard(checkpoint->manifest, shard, &summary), "%s",
                      checkpoint->pin.path));
    File file;
    TRY(file_open(path_format("%s/" SHARD_NAME, checkpoint->folder.text, shard).text, &file));
    FrameRecord *records = NULL;
    Status status;
    int tries = 0;
    do
        status = footer_read(&file, &summary, &records);
    while (remote_read_again(file.path, status, &tries));
    for (int64_t i = 0; status == OK && i < summary.frames; i++) {
        records[i].tensor = table_index(checkpoint, records[i].tensor);
        if (is_valid(checkpoint, &records[i]))
            APPEND(checkpoint->frames, checkpoint->frame_count) = (Frame){records[i], shard};
        else
            status = fail(ERROR_INPUT, "%s is damaged: frame %lld is no part of the model",
                          file.path, (long long)i);
    }
    free(records);
    file_close(&file);
    return status;
}

static int64_t group_of(const Frame *frame) {
    return frame->record.tensor * MAX_STATE_SLOTS + frame->record.slot;
}

static int compare_frames(const void *left, const void *right) {
    const Frame *a = left, *b = right;
    int64_t order = group_of(a) != group_of(b) ? group_of(a) - group_of(b)
                    : a->shard != b->shard     ? a->shard - b->shard
                                               : a->record.offset - b->record.offset;
    return (order > 0) - (order < 0);
}

Status checkpoint_index(Checkpoint *checkpoint, int threads) {
    checkpoint->cursors = NEW(Cursor, threads);
    checkpoint->cursor_count = threads;
    for (int i = 0; i < threads; i++)
        checkpoint->cursors[i].folder = checkpoint->folder.text;
    int shards = (int)json_array_size(json_object_get(checkpoint->manifest, "files"));
    for (int shard = 0; shard < shards; shard++)
        TRY(index_shard(checkpoint, shard));
    if (checkpoint->frames)
        qsort(checkpoint->frames, (size_t)checkpoint->frame_count, sizeof(Frame), compare_frames);

    int groups = checkpoint->table.count * MAX_STATE_SLOTS;
    checkpoint->starts = NEW(int64_t, groups + 1);
    for (int64_t group = 0, at = 0; group < groups; checkpoint->starts[++group] = at) {
        const Tensor *tensor = &checkpoint->table.tensors[group / MAX_STATE_SLOTS];
        int64_t elements = 0;
        for (; checkpoint->frames && at < checkpoint->frame_count &&
               group_of(&checkpoint->frames[at]) == group;
             at++)
            elements += checkpoint->frames[at].record.region.count;
        int slot = (int)(group % MAX_STATE_SLOTS);
        bool is_stored = (slot == STATE_MASTER && tensor->storage == STORAGE_OWN) ||
                         slot < checkpoint->slots[group / MAX_STATE_SLOTS].count;
        if (is_stored && elements != tensor_elements(tensor))
            return fail(ERROR_INPUT, "%s is damaged: it has %lld of the %lld values of %s",
                        checkpoint->folder.text, (long long)elements,
                        (long long)tensor_elements(tensor), tensor->name);
    }
    return OK;
}

/* Its place in the tensor's list, or -1. */
static int find_slot(const Checkpoint *checkpoint, int tensor, const char *slot) {
    const SlotNames *slots = &checkpoint->slots[tensor];
    int index = slots->count - 1;
    while (index >= 0 && strcmp(slots->names[index], slot) != 0)
        index--;
    return index;
}

bool checkpoint_trains(const Checkpoint *checkpoint, int tensor) {
    return checkpoint->slots[tensor].count > 1 + checkpoint_has_slot(checkpoint, tensor, MASK_SLOT);
}

bool checkpoint_has_slot(const Checkpoint *checkpoint, int tensor, const char *slot) {
    return find_slot(checkpoint, tensor, slot) >= 0;
}

Status checkpoint_read(void *context, int thread, int tensor, const char *slot,
                       const Region *region, float *values) {
    const Checkpoint *checkpoint = context;
    const char *name = checkpoint->table.tensors[tensor].name;
    int index = find_slot(checkpoint, tensor, slot);
    if (index < 0)
        return fail(ERROR_INPUT, "%s has no %s for %s", checkpoint->folder.text, slot, name);
    const int64_t *range = &checkpoint->starts[tensor * MAX_STATE_SLOTS + index];
    int64_t copied;
    TRY(cursor_copy(&checkpoint->cursors[thread], checkpoint->frames + range[0],
                    range[1] - range[0], region, values, &copied));
    if (copied != region->count)
        return fail(ERROR_INPUT, "%s is damaged: its frames do not cover %s exactly once",
                    checkpoint->folder.text, name);
    return OK;
}

Status checkpoint_verify(Checkpoint *checkpoint) {
    Status status = OK;
    float *values = NEW(float, FRAME_ELEMENTS);
    for (int64_t i = 0; i < checkpoint->frame_count && status == OK; i++)
        status = cursor_decode(&checkpoint->cursors[0], &checkpoint->frames[i], values);
    free(values);
    return status;
}
