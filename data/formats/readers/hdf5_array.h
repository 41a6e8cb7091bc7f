/* An HDF5 data set of integers or booleans, read as rows that follow each other. One of one
 * dimension is a single row, and one of three is [rows, planes, columns]. */
#pragma once

#include "data/formats/readers/hdf5_storage.h"
#include "data/formats/readers/token_format.h"

typedef struct {
    const char *name;          /* NULL where the file has none */
    hid_t data, space, stored; /* 0 once it is closed */
    Hdf5Storage storage;
    IntegerType type;
    int dimensions;
    int64_t rows, planes, columns;
    bool ragged; /* each value is a list of integers, which only hdf5_lists.h reads */
    bool compressed;
    int64_t cache_bytes; /* its cache, and what unpacking a chunk takes */
} Hdf5Array;

bool hdf5_has(hid_t file, const char *name);
/* Opens the first of `names`, a list that ends with NULL, that the file has. Having none is no
 * failure. Close it even if this fails. */
Status hdf5_array_open(hid_t file, const char *const *names, Hdf5Array *array);
/* The same, but it may be ragged. */
Status hdf5_array_open_any(hid_t file, const char *const *names, Hdf5Array *array);
void hdf5_array_close(Hdf5Array *array);

/* Whether it can still be read once it is closed, through `file`, in which it was opened. */
bool hdf5_array_locate(Hdf5Array *array, const File *file);

/* Adds the files that hold its values, unless they are listed: its own, which an external link may
 * have led to, and those of a virtual data set or of external storage. */
void hdf5_array_list_files(const Hdf5Array *array, Names *paths);

Status hdf5_array_read(const Hdf5Array *array, int plane, int64_t first, int64_t count,
                       int64_t *values);
