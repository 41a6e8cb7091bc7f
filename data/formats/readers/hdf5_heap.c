/* The structures are the global heap's in the HDF5 File Format Specification. */
#include "data/formats/readers/hdf5_heap.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

#define REFERENCE_TAG "tessera list reference"
#define MAX_COLLECTION_BYTES (16 * MIB)

typedef struct {
    char signature[4];
    uint8_t version, reserved[3];
    int64_t bytes; /* with this header */
} CollectionHeader;

/* Its bytes follow, padded to a multiple of 8. Index 0 is the free space at the end. */
typedef struct {
    uint16_t index, references;
    uint32_t reserved;
    int64_t bytes;
} ObjectHeader;

/* A conversion that leaves the file's bytes as they are. */
static herr_t keep_references(hid_t from, hid_t to, H5T_cdata_t *state, size_t count, size_t stride,
                              size_t background_stride, void *values, void *background,
                              hid_t transfer) {
    (void)count, (void)stride, (void)background_stride, (void)values, (void)background;
    (void)transfer;
    if (state->command != H5T_CONV_INIT)
        return 0;
    state->need_bkg = H5T_BKG_NO;
    return H5Tget_size(from) == H5Tget_size(to) ? 0 : -1;
}

Status hdf5_heap_references(const Hdf5Array *array, Span rows, ListReference *references) {
    static bool registered;
    hdf5_quiet();
    hid_t raw = H5Tcreate(H5T_OPAQUE, sizeof *references);
    H5Tset_tag(raw, REFERENCE_TAG);
    if (!registered)
        registered =
            H5Tregister(H5T_PERS_SOFT, REFERENCE_TAG, array->stored, raw, keep_references) >= 0;
    hsize_t start = (hsize_t)rows.first, size = (hsize_t)rows.count;
    hid_t memory = H5Screate_simple(1, &size, NULL);
    H5Sselect_hyperslab(array->space, H5S_SELECT_SET, &start, NULL, &size, NULL);
    Status status =
        hdf5_check(H5Dread(array->data, raw, memory, array->space, H5P_DEFAULT, references),
                   ERROR_INPUT, path_format("read /%s", array->name).text);
    hdf5_release(memory);
    hdf5_release(raw);
    return status;
}

Status hdf5_heap_open(const Hdf5Array *array, Hdf5Heap *heap) {
    *heap = (Hdf5Heap){.base = hdf5_user_block_bytes(array->data)};
    hid_t creation = H5Dget_create_plist(array->data);
    bool is_virtual = H5Pget_layout(creation) == H5D_VIRTUAL;
    hdf5_release(creation);
    if (is_virtual)
        return fail(ERROR_INPUT, "/%s is a virtual data set of lists; give the files behind it",
                    array->name);
    Path path = {""};
    TRY(hdf5_check(H5Fget_name(array->data, path.text, PATH_MAX), ERROR_INPUT, "name its file"));
    return file_open(path.text, &heap->file);
}

void hdf5_heap_close(Hdf5Heap *heap) {
    file_close(&heap->file);
    free(heap->held);
    *heap = (Hdf5Heap){0};
}

static Status damaged(void) {
    return fail(ERROR_INPUT, "the heap that holds it is damaged");
}

static Status hold(Hdf5Heap *heap, int64_t address) {
    if (heap->bytes > 0 && heap->address == address)
        return OK;
    CollectionHeader header;
    int64_t end = heap->file.bytes - heap->base;
    heap->bytes = 0;
    if (address <= 0 || address > end - (int64_t)sizeof header)
        return damaged();
    TRY(file_read(&heap->file, heap->base + address, &header, sizeof header));
    if (memcmp(header.signature, "GCOL", sizeof header.signature) != 0 ||
        header.bytes < (int64_t)sizeof header ||
        header.bytes > min64(MAX_COLLECTION_BYTES, end - address))
        return damaged();
    heap->held = memory_resize(heap->held, header.bytes, 1);
    TRY(file_read(&heap->file, heap->base + address, heap->held, header.bytes));
    heap->address = address;
    heap->bytes = header.bytes;
    heap->place = sizeof header;
    return OK;
}

/* Moves `place` on to the object, if it is there or later. */
static bool seek(Hdf5Heap *heap, uint32_t index, ObjectHeader *header) {
    for (int64_t size = sizeof *header; heap->place + size <= heap->bytes;
         heap->place += size + round_up(header->bytes, 8)) {
        memcpy(header, heap->held + heap->place, sizeof *header);
        if (header->index == 0 || header->bytes < 0 ||
            header->bytes > heap->bytes - heap->place - size)
            return false;
        if (header->index == index)
            return true;
    }
    return false;
}

Status hdf5_heap_read(Hdf5Heap *heap, ListReference list, int width, void *values) {
    ObjectHeader header;
    if (list.length == 0)
        return OK;
    TRY(hold(heap, list.collection));
    bool found = seek(heap, list.object, &header);
    if (!found) {
        heap->place = sizeof(CollectionHeader);
        found = seek(heap, list.object, &header);
    }
    if (!found || header.bytes != (int64_t)list.length * width)
        return damaged();
    memcpy(values, heap->held + heap->place + sizeof header, (size_t)header.bytes);
    return OK;
}
