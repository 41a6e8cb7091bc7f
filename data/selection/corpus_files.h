/* From what a user names to a list of files. */
#pragma once

#include "data/selection/selection.h"

#define STANDARD_INPUT "-"

/* A file that every run's folder has. */
#define RUN_MARKER ".lineage.json"

/* Expands folders and patterns, each in name order, and leaves out what is in the folder `out`,
 * which may be NULL. Free the selection even if this fails. */
Status corpus_files_list(const Names *named, const char *out, Selection *selection);

/* Whether a path in a folder or an archive is something that lies beside data: a hidden file, a
 * Mac's resource fork, or the description of a saved Hugging Face data set. */
bool corpus_files_ignore(const char *path);
