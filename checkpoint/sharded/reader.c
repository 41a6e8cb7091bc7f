/* Opening a checkpoint and indexing its frames. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "checkpoint/sharded/cursor.h"
#include "checkpoint/sharded/footer.h"
#include "checkpoint/sharded/manifest.h"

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
        status = model_config_from_json(json_object_get(checkpoint->manifest, "model"),
                                        &checkpoint->config);
    if (status == OK)
        model_tensors(&checkpoint->config, &checkpoint->table);
    return error_context(status, "%s", manifest.text);
}

void checkpoint_close(Checkpoint *checkpoint) {
    for (int i = 0; i < checkpoint->cursor_count; i++)
        cursor_free(&checkpoint->cursors[i]);
    free(checkpoint->cursors);
    free(checkpoint->frames);
    free(checkpoint->starts);
    tensor_table_free(&checkpoint->table);
    json_decref(checkpoint->manifest);
    file_close(&checkpoint->pin);
    *checkpoint = (Checkpoint){0};
}

/* Tensors are known by name, so the table's order is free to change. */
static int table_index(const Checkpoint *checkpoint, int64_t listed) {
    const json_t *entry =
        listed < 0
            ? NULL
            : json_array_get(json_object_get(checkpoint->manifest, "tensors"), (size_t)listed);
    const char *name = json_string_value(json_object_get(entry, "name"));
    for (int i = 0; name && i < checkpoint->table.count; i++) {
        int index = (int)((listed + i) % checkpoint->table.count);
        if (strcmp(checkpoint->table.tensors[index].name, name) == 0)
            return index;
    }
    return -1;
}

static bool is_within(int64_t first, int64_t count, int64_t size) {
    return first >= 0 && count >= 1 && first < size && count <= size - first;
}

static bool is_valid(const Checkpoint *checkpoint, const FrameRecord *record) {
    if (record->tensor < 0 || record->kind < 0 || record->kind >= STATE_KIND_COUNT ||
        (record->dtype != DTYPE_F32 && record->dtype != DTYPE_BF16))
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
    Status status = footer_read(&file, &summary, &records);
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
    return frame->record.tensor * STATE_KIND_COUNT + frame->record.kind;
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
    int shards = (int)json_array_size(json_object_get(checkpoint->manifest, "files"));
    for (int shard = 0; shard < shards; shard++)
        TRY(index_shard(checkpoint, shard));
    if (checkpoint->frames)
        qsort(checkpoint->frames, (size_t)checkpoint->frame_count, sizeof(Frame), compare_frames);

    int groups = checkpoint->table.count * STATE_KIND_COUNT;
    checkpoint->starts = NEW(int64_t, groups + 1);
    for (int64_t group = 0, at = 0; group < groups; checkpoint->starts[++group] = at) {
        const Tensor *tensor = &checkpoint->table.tensors[group / STATE_KIND_COUNT];
        int64_t elements = 0;
        for (; checkpoint->frames && at < checkpoint->frame_count &&
               group_of(&checkpoint->frames[at]) == group;
             at++)
            elements += checkpoint->frames[at].record.region.count;
        if (elements != tensor->rows * tensor->columns)
            return fail(ERROR_INPUT, "%s is damaged: it has %lld of the %lld values of %s",
                        checkpoint->folder.text, (long long)elements,
                        (long long)(tensor->rows * tensor->columns), tensor->name);
    }
    return OK;
}
