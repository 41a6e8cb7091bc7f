/* The structures are those of the HDF5 File Format Specification, with addresses of 8 bytes. */
#include "data/formats/readers/hdf5_storage.h"

#include <string.h>

#include "base/numbers.h"

typedef struct {
    uint8_t version, reserved;
    uint16_t messages;
    uint32_t references, bytes, padding;
} ObjectHeader;

typedef struct {
    uint16_t type, bytes;
    uint8_t flags, reserved[3];
} MessageHeader;

/* The message of a chunked data set. Its last dimension is a value's bytes. */
typedef struct __attribute__((packed)) {
    uint8_t version, kind, dimensions;
    int64_t index;
    uint32_t chunk_values, width;
} ChunkedLayout;

enum { LAYOUT_MESSAGE = 8, LAYOUT_VERSION = 3, LAYOUT_CHUNKED = 2, HEADER_BYTES = 1024 };

/* A child's key is that of the first chunk under it. */
typedef struct {
    uint32_t chunk_bytes, skipped_filters;
    int64_t first, first_byte;
    int64_t child;
} IndexEntry;

enum { NODE_ENTRIES = 64, NODE_OF_CHUNKS = 1 };

typedef struct {
    char signature[4];
    uint8_t type, level;
    uint16_t used;
    int64_t left, right;
    IndexEntry entries[NODE_ENTRIES];
} IndexNode;

static bool read_within(const File *file, int64_t address, void *to, int64_t bytes) {
    return 0 <= address && address <= file->bytes - bytes &&
           file_read(file, address, to, bytes) == OK;
}

/* Not so where an external link has led elsewhere. */
static bool lies_in(hid_t data, const File *file) {
    Path name = {""};
    return H5Fget_name(data, name.text, PATH_MAX) > 0 && strcmp(name.text, file->path) == 0;
}

/* The library tells where the header is, but not what its layout message says. A file with
 * addresses of another size has other sizes in that message than the ones it is compared with. */
static bool find_index(hid_t data, Hdf5Storage *storage) {
    hobj_ref_t address;
    ObjectHeader header;
    char messages[HEADER_BYTES];
    if (H5Rcreate(&address, data, ".", H5R_OBJECT, -1) < 0 ||
        !read_within(storage->file, (int64_t)address, &header, sizeof header) ||
        header.version != 1)
        return false;
    const int64_t bytes = min64(header.bytes, sizeof messages);
    if (!read_within(storage->file, (int64_t)(address + sizeof header), messages, bytes))
        return false;
    MessageHeader message;
    ChunkedLayout layout;
    for (size_t at = 0; at + sizeof message + sizeof layout <= (size_t)bytes; at += message.bytes) {
        memcpy(&message, messages + at, sizeof message);
        at += sizeof message;
        if (message.type != LAYOUT_MESSAGE)
            continue;
        memcpy(&layout, messages + at, sizeof layout);
        storage->address = layout.index;
        return layout.version == LAYOUT_VERSION && layout.kind == LAYOUT_CHUNKED &&
               layout.dimensions == 2 && layout.width == (uint32_t)storage->width &&
               (int64_t)layout.chunk_values * layout.width == storage->chunk_bytes;
    }
    return false;
}

bool hdf5_storage_find(hid_t data, int width, const File *file, Hdf5Storage *storage) {
    *storage = (Hdf5Storage){.file = file, .width = width};
    if (file->remote || !lies_in(data, file) || hdf5_user_block_bytes(data) > 0)
        return false;
    hsize_t chunk = 0;
    hid_t creation = H5Dget_create_plist(data);
    const H5D_layout_t layout = H5Pget_layout(creation);
    const bool is_whole = layout == H5D_CONTIGUOUS && H5Pget_external_count(creation) == 0;
    const bool is_chunked = layout == H5D_CHUNKED && H5Pget_chunk(creation, 1, &chunk) == 1;
    hdf5_release(creation);
    if (is_whole) {
        storage->address = (int64_t)H5Dget_offset(data);
        return 0 < storage->address && storage->address <= file->bytes;
    }
    storage->chunk_bytes = (int64_t)chunk * width;
    return is_chunked && chunk > 0 && find_index(data, storage);
}

/* The address of the chunk that begins with value number `first`, or -1. Levels only fall, so a
 * damaged index cannot loop. */
static int64_t find_chunk(const Hdf5Storage *storage, int64_t first) {
    IndexNode node;
    for (int64_t address = storage->address, above = UINT8_MAX + 1;; above = node.level) {
        if (!read_within(storage->file, address, &node, sizeof node) ||
            memcmp(node.signature, "TREE", sizeof node.signature) != 0 ||
            node.type != NODE_OF_CHUNKS || node.level >= above || node.used == 0 ||
            node.used > NODE_ENTRIES)
            return -1;
        const IndexEntry *entry = node.entries + node.used - 1;
        while (entry > node.entries && entry->first > first)
            entry--;
        address = entry->child;
        if (node.level > 0)
            continue;
        const bool found = entry->first == first && entry->chunk_bytes == storage->chunk_bytes;
        return found && address <= storage->file->bytes ? address : -1;
    }
}

bool hdf5_storage_read(const Hdf5Storage *storage, int64_t first, int64_t count, void *values) {
    const int64_t start = first * storage->width, bytes = count * storage->width;
    if (storage->chunk_bytes == 0)
        return read_within(storage->file, storage->address + start, values, bytes);
    for (int64_t done = 0, taken; done < bytes; done += taken) {
        const int64_t within = (start + done) % storage->chunk_bytes;
        const int64_t chunk = find_chunk(storage, (start + done - within) / storage->width);
        taken = min64(bytes - done, storage->chunk_bytes - within);
        if (chunk < 0 || !read_within(storage->file, chunk + within, (char *)values + done, taken))
            return false;
    }
    return true;
}
