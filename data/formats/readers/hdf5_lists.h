/* An HDF5 data set as a list of integers for each row: the rows of two dimensions, the values of a
 * ragged one, or each value of one dimension alone. */
#pragma once

#include "data/formats/readers/hdf5_array.h"

/* Zeroed, it is empty. */
typedef struct {
    int64_t *values;
    int64_t *starts; /* by list, and then the end */
} Hdf5Lists;

Status hdf5_lists_check(const Hdf5Array *array);
int64_t hdf5_lists_count(const Hdf5Array *array);

/* Replaces what `lists` held. The array must be open. */
Status hdf5_lists_read(const Hdf5Array *array, Span rows, Hdf5Lists *lists);
/* Only the lengths of a ragged one, which is much quicker. */
Status hdf5_lists_measure(const Hdf5Array *array, Span rows, int64_t *lengths);
void hdf5_lists_free(Hdf5Lists *lists);
