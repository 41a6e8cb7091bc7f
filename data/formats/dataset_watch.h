/* Watches a data set's files, each with those beside it that describe it. */
#pragma once

#include "base/file_watch.h"

typedef struct {
    FileWatch *watches; /* the token file's, and then its side files' */
    int count;
    bool is_unchecked;
} WatchedFile;

typedef struct {
    WatchedFile *files;
    int count;
    int *unchecked; /* [unchecked_count]: the files that have been read since the last check */
    int unchecked_count;
    int next_in_turn;
} DatasetWatch;

void dataset_watch_open(int files, DatasetWatch *watch);
/* Does nothing to one that is zeroed. */
void dataset_watch_close(DatasetWatch *watch);

Status dataset_watch_add(DatasetWatch *watch, int file, const Names *paths);
void dataset_watch_note_read(DatasetWatch *watch, int file);
/* Checks the files that have been read, as file_watch_check() does. */
Status dataset_watch_check(DatasetWatch *watch, bool *disturbed);
/* Has the next check take in one more file, each in its turn, whether or not it is read. */
void dataset_watch_take_turn(DatasetWatch *watch);
