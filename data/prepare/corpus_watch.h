/* Notices a corpus that changes while it is prepared, whose tokens would be of no one version. */
#pragma once

#include "base/file_watch.h"

typedef struct {
    FileWatch *files; /* zeroed for a pipe, and for a file that cannot be read */
    int count;
} CorpusWatch;

void corpus_watch_open(const Names *files, CorpusWatch *watch);
void corpus_watch_close(CorpusWatch *watch);

Status corpus_watch_check_file(CorpusWatch *watch, int64_t file);
/* Checks them all. A change explains any failure of the `reading`; without one, that is returned.
 */
Status corpus_watch_check(CorpusWatch *watch, Status reading);
