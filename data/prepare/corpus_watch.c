#include "data/prepare/corpus_watch.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "data/selection/corpus_files.h"

/* A pipe is not opened, because its writer would take that for its reader. */
static bool is_regular(const char *path) {
    struct stat info;
    return strcmp(path, STANDARD_INPUT) != 0 && stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

void corpus_watch_open(const Names *files, CorpusWatch *watch) {
    *watch = (CorpusWatch){NEW(FileWatch, files->count), files->count};
    for (int i = 0; i < files->count; i++)
        if (is_regular(files->items[i]) &&
            file_watch_begin(files->items[i], WATCH_HASHED_BYTES / files->count,
                             &watch->files[i]) != OK)
            file_watch_end(&watch->files[i]);
}

void corpus_watch_close(CorpusWatch *watch) {
    for (int i = 0; i < watch->count; i++)
        file_watch_end(&watch->files[i]);
    free(watch->files);
    *watch = (CorpusWatch){0};
}

Status corpus_watch_check_file(CorpusWatch *watch, int64_t file) {
    return watch->files[file].path ? file_watch_check(&watch->files[file], NULL) : OK;
}

Status corpus_watch_check(CorpusWatch *watch, Status reading) {
    for (int i = 0; i < watch->count; i++)
        TRY(corpus_watch_check_file(watch, i));
    return reading;
}
