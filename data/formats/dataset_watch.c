#include "data/formats/dataset_watch.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"

void dataset_watch_open(int files, DatasetWatch *watch) {
    *watch = (DatasetWatch){
        .files = NEW(WatchedFile, files), .count = files, .unchecked = NEW(int, files)};
}

void dataset_watch_close(DatasetWatch *watch) {
    for (WatchedFile *file = watch->files; file && file < watch->files + watch->count; file++) {
        for (int i = 0; i < file->count; i++)
            file_watch_end(&file->watches[i]);
        free(file->watches);
    }
    free(watch->files);
    free(watch->unchecked);
    *watch = (DatasetWatch){0};
}

Status dataset_watch_add(DatasetWatch *watch, int file, const Names *paths) {
    WatchedFile *watched = &watch->files[file];
    int64_t allowance = WATCH_HASHED_BYTES / watch->count / max64(paths->count, 1);
    for (int i = 0; i < paths->count; i++)
        TRY(file_watch_begin(paths->items[i], allowance,
                             &APPEND(watched->watches, watched->count)));
    return OK;
}

void dataset_watch_note_read(DatasetWatch *watch, int file) {
    if (!watch->files[file].is_unchecked)
        watch->unchecked[watch->unchecked_count++] = file;
    watch->files[file].is_unchecked = true;
}

Status dataset_watch_check(DatasetWatch *watch, bool *disturbed) {
    for (; watch->unchecked_count > 0; watch->unchecked_count--) {
        WatchedFile *file = &watch->files[watch->unchecked[watch->unchecked_count - 1]];
        for (int i = 0; i < file->count; i++)
            TRY(file_watch_check(&file->watches[i], disturbed));
        file->is_unchecked = false;
    }
    return OK;
}

void dataset_watch_take_turn(DatasetWatch *watch) {
    dataset_watch_note_read(watch, watch->next_in_turn);
    watch->next_in_turn = (watch->next_in_turn + 1) % watch->count;
}
