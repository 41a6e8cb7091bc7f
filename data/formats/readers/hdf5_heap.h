/* The heap in which an HDF5 file keeps the lists of a ragged data set. The library trusts the sizes
 * in it, and crashes or hangs where they are damaged, so it is asked only for the references. */
#pragma once

#include "data/formats/readers/hdf5_array.h"

/* As a file with addresses of 8 bytes has it. */
typedef struct __attribute__((packed)) {
    uint32_t length; /* in values */
    int64_t collection;
    uint32_t object;
} ListReference;

Status hdf5_heap_references(const Hdf5Array *array, Span rows, ListReference *references);

/* Zeroed, it is closed. */
typedef struct {
    File file;
    int64_t base; /* that addresses count from */
    /* The collection that was read last, and the place in it of the object that was. */
    char *held;
    int64_t address, bytes, place;
} Hdf5Heap;

/* That of an open array's file. Close it even if this fails. */
Status hdf5_heap_open(const Hdf5Array *array, Hdf5Heap *heap);
void hdf5_heap_close(Hdf5Heap *heap);
/* The list's values as they are stored, each `width` bytes. */
Status hdf5_heap_read(Hdf5Heap *heap, ListReference list, int width, void *values);
