/* The tensors of one or more safetensors files, by name. The parts of a quantised tensor may lie in
 * several files, so every header is read before a tensor is looked up. */
#pragma once

#include "checkpoint/safetensors/safetensors.h"

/* Zeroed, it is empty. */
typedef struct {
    File *files;
    int count;
    json_t *tensors; /* its keys are the names, in the files' order */
} WeightFiles;

typedef struct {
    int file;
    int64_t offset; /* in the file */
} FilePlace;

/* safetensors_read_header() has checked that its bytes lie within its file. */
typedef struct {
    const json_t *json; /* NULL for a name that no file has */
    const char *dtype;
    FilePlace place;
    int64_t bytes;
} FileEntry;

/* Checks that one which is there has this type, as safetensors names it, and this shape. */
Status file_entry_check(const FileEntry *entry, const char *dtype, FileShape shape);

Status weight_files_add(WeightFiles *files, const char *path);
/* Adds the files that a folder's model.safetensors.index.json lists. */
Status weight_files_add_indexed(WeightFiles *files, const char *folder);
/* Frees the headers, which entries point into, and keeps the files open. */
void weight_files_forget_names(WeightFiles *files);
void weight_files_close(WeightFiles *files);

/* Of the name with a suffix added. */
FileEntry weight_files_find(const WeightFiles *files, const char *name, const char *suffix);
/* Whether the name ends in `suffix`, and there is a tensor with `instead` in its place. */
bool weight_files_have_stem(const WeightFiles *files, const char *name, const char *suffix,
                            const char *instead);

/* From any thread. */
static inline Status weight_files_read(const WeightFiles *files, FilePlace place, int64_t skip,
                                       void *data, int64_t bytes) {
    return file_read(&files->files[place.file], place.offset + skip, data, bytes);
}
