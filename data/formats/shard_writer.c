#include "data/formats/shard_writer.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffers.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "data/formats/readers/hdf5_common.h"

#define SHARD_PREFIX "tokens-"

enum { CHUNK_TOKENS = 1 << 16 };

struct ShardWriter {
    bool apart;
    Path path;
    hid_t file, tokens, mask; /* 0 if not open */
    int64_t written, pending;
    uint64_t *offsets;
    int64_t offset_count;
    Text origins;
    int32_t chunk[CHUNK_TOKENS];
    char mask_chunk[CHUNK_TOKENS];
};

Path shard_path(const char *folder, int64_t number) {
    return path_format("%s/" SHARD_PREFIX "%06lld.h5", folder, (long long)number);
}

int64_t shard_number(const char *name) {
    if (strncmp(name, SHARD_PREFIX, strlen(SHARD_PREFIX)) != 0)
        return -1;
    const char *digits = name + strlen(SHARD_PREFIX);
    size_t count = strspn(digits, "0123456789");
    return count > 0 && strcmp(digits + count, ".h5") == 0 ? strtoll(digits, NULL, 10) : -1;
}

bool shard_is_ours(const char *path) {
    hid_t access = hdf5_access(), file = H5Fopen(path, H5F_ACC_RDONLY, access);
    bool ours = file >= 0 && H5Aexists(file, VERSION_ATTRIBUTE) > 0;
    hdf5_release(file);
    hdf5_release(access);
    return ours;
}

static Status check(int64_t result) {
    return hdf5_check(result, ERROR_SYSTEM, "write a token shard");
}

static Status write_attribute(hid_t file, const char *name, hid_t type, const void *value) {
    hid_t scalar = H5Screate(H5S_SCALAR);
    hid_t attribute = H5Acreate2(file, name, type, scalar, H5P_DEFAULT, H5P_DEFAULT);
    Status status = check(attribute < 0 ? attribute : H5Awrite(attribute, type, value));
    hdf5_release(attribute);
    hdf5_release(scalar);
    return status;
}

/* One that can grow if `size` is 0. */
static Status create_dataset(hid_t file, const char *name, hid_t type, hsize_t size,
                             hid_t *dataset) {
    hid_t space = H5Screate_simple(1, &size, size ? NULL : &(hsize_t){H5S_UNLIMITED});
    hid_t creation = H5Pcreate(H5P_DATASET_CREATE);
    H5Pset_obj_track_times(creation, false);
    if (!size)
        H5Pset_chunk(creation, 1, &(hsize_t){CHUNK_TOKENS});
    Status status =
        check(*dataset = H5Dcreate2(file, name, type, space, H5P_DEFAULT, creation, H5P_DEFAULT));
    hdf5_release(creation);
    hdf5_release(space);
    return status;
}

static Status name_tokenizer(hid_t file, const char *fingerprint) {
    hid_t text = H5Tcopy(H5T_C_S1);
    H5Tset_size(text, strlen(fingerprint) + 1);
    Status status = write_attribute(file, TOKENIZER_ATTRIBUTE, text, fingerprint);
    hdf5_release(text);
    return status;
}

Status shard_writer_create(const char *path, const ShardFormat *format, ShardWriter **result) {
    ShardWriter *writer = *result = NEW(ShardWriter, 1);
    writer->path = path_format("%s", path);
    APPEND(writer->offsets, writer->offset_count) = 0;
    hid_t access = hdf5_access();
    Status status = check(writer->file = H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, access));
    hdf5_release(access);
    TRY(status);
    TRY(write_attribute(writer->file, VERSION_ATTRIBUTE, H5T_NATIVE_INT64,
                        &(int64_t){format->paired ? PAIRS_FORMAT_VERSION : SHARD_FORMAT_VERSION}));
    if (format->tokenizer)
        TRY(name_tokenizer(writer->file, format->tokenizer));
    if (format->masked)
        TRY(create_dataset(writer->file, "loss_mask", H5T_STD_U8LE, 0, &writer->mask));
    return create_dataset(writer->file, TOKENS_DATASET,
                          format->wide ? H5T_STD_U32LE : H5T_STD_U16LE, 0, &writer->tokens);
}

void shard_writer_destroy(ShardWriter *writer) {
    if (!writer)
        return;
    hdf5_release(writer->tokens);
    hdf5_release(writer->mask);
    hdf5_release(writer->file);
    free(writer->offsets);
    free(writer->origins.data);
    free(writer);
}

/* Makes `count` values at `start` the end of the data set. */
static Status write_end(hid_t dataset, hid_t type, const void *values, hsize_t start,
                        hsize_t count) {
    TRY(check(H5Dset_extent(dataset, &(hsize_t){start + count})));
    if (count == 0)
        return OK;
    hid_t space = H5Dget_space(dataset), memory = H5Screate_simple(1, &count, NULL);
    H5Sselect_hyperslab(space, H5S_SELECT_SET, &start, NULL, &count, NULL);
    Status status = check(H5Dwrite(dataset, type, memory, space, H5P_DEFAULT, values));
    hdf5_release(memory);
    hdf5_release(space);
    return status;
}

static Status flush_chunk(ShardWriter *writer) {
    hsize_t start = (hsize_t)writer->written, count = (hsize_t)writer->pending;
    writer->written += writer->pending;
    writer->pending = 0;
    if (writer->mask)
        TRY(write_end(writer->mask, H5T_NATIVE_UINT8, writer->mask_chunk, start, count));
    return write_end(writer->tokens, H5T_NATIVE_INT32, writer->chunk, start, count);
}

Status shard_writer_add(ShardWriter *writer, const int32_t *tokens, const char *mask,
                        int64_t count) {
    for (int64_t done = 0, taken; done < count; done += taken) {
        taken = min64(count - done, CHUNK_TOKENS - writer->pending);
        memcpy(writer->chunk + writer->pending, tokens + done, (size_t)taken * sizeof *tokens);
        if (mask)
            memcpy(writer->mask_chunk + writer->pending, mask + done, (size_t)taken);
        writer->pending += taken;
        if (writer->pending == CHUNK_TOKENS)
            TRY(flush_chunk(writer));
    }
    return OK;
}

int64_t shard_writer_end_document(ShardWriter *writer) {
    int64_t end = writer->written + writer->pending;
    APPEND(writer->offsets, writer->offset_count) = (uint64_t)end;
    return end;
}

Status shard_writer_drop_document(ShardWriter *writer) {
    int64_t start = (int64_t)writer->offsets[writer->offset_count - 1];
    writer->written = min64(writer->written, start);
    writer->pending = start - writer->written;
    return flush_chunk(writer);
}

int64_t shard_writer_documents(const ShardWriter *writer) {
    return writer->offset_count - 1;
}

void shard_writer_keep_apart(ShardWriter *writer) {
    writer->apart = true;
}

void shard_writer_note_origin(ShardWriter *writer, const char *origin) {
    for (const char *at = origin; *at; at++)
        text_add(&writer->origins, *at == '\n' ? " " : at, 1);
    text_add(&writer->origins, "\n", 1);
}

static Status write_origins(const ShardWriter *writer) {
    hid_t origins;
    TRY(create_dataset(writer->file, ORIGINS_DATASET, H5T_STD_U8LE, (hsize_t)writer->origins.bytes,
                       &origins));
    Status status = check(
        H5Dwrite(origins, H5T_NATIVE_UINT8, H5S_ALL, H5S_ALL, H5P_DEFAULT, writer->origins.data));
    hdf5_release(origins);
    return status;
}

Status shard_writer_finish(ShardWriter *writer) {
    TRY(flush_chunk(writer));
    if (writer->origins.bytes > 0)
        TRY(write_origins(writer));
    if (writer->apart && !writer->mask)
        TRY(write_attribute(writer->file, APART_ATTRIBUTE, H5T_NATIVE_INT64, &(int64_t){1}));
    hid_t offsets;
    TRY(create_dataset(writer->file, OFFSETS_DATASET, H5T_STD_U64LE, (hsize_t)writer->offset_count,
                       &offsets));
    Status status =
        check(H5Dwrite(offsets, H5T_NATIVE_UINT64, H5S_ALL, H5S_ALL, H5P_DEFAULT, writer->offsets));
    if (status == OK)
        status = check(H5Fflush(writer->file, H5F_SCOPE_LOCAL));
    hdf5_release(offsets);
    TRY(status);
    hid_t tokens = writer->tokens, mask = writer->mask, file = writer->file;
    writer->tokens = writer->mask = writer->file = 0;
    TRY(check(H5Dclose(tokens)));
    TRY(check(mask ? H5Dclose(mask) : 0));
    TRY(check(H5Fclose(file)));
    if (shard_writer_documents(writer) == 0)
        return path_remove(writer->path.text);
    File closed;
    TRY(file_open(writer->path.text, &closed));
    return file_finish(&closed);
}
