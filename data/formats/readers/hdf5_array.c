#include "data/formats/readers/hdf5_array.h"

#include <string.h>

#include "base/numbers.h"
#include "data/formats/readers/flat.h"

enum { FILTER_LZF = 32000, MAX_DIMENSIONS = 3, CACHE_SLOTS = 1009 };
/* h5py's automatic chunks split rows, so that reading one row unpacks dozens of them. */
#define CACHE_BYTES (16 * MIB)
#define MAX_ELEMENTS ((int64_t)1 << 52)

bool hdf5_has(hid_t file, const char *name) {
    return H5Lexists(file, name, H5P_DEFAULT) > 0;
}

static Status check_filters(Hdf5Array *array) {
    Status status = OK;
    hid_t creation = H5Dget_create_plist(array->data);
    for (int i = 0; i < H5Pget_nfilters(creation); i++) {
        H5Z_filter_t filter =
            H5Pget_filter2(creation, (unsigned)i, NULL, NULL, NULL, 0, NULL, NULL);
        array->compressed = true;
        if (H5Zfilter_avail(filter) <= 0)
            status =
                fail(ERROR_INPUT,
                     "/%s is compressed with %s (filter %d), which the HDF5 library cannot read; "
                     "save it with compression=\"gzip\" or none",
                     array->name, filter == FILTER_LZF ? "lzf" : "a plug-in", filter);
    }
    hdf5_release(creation);
    return status;
}

/* h5py stores booleans as an enumeration. Values are read as they are stored, because the library's
 * conversions cost more than the reading. */
static Status check_type(Hdf5Array *array) {
    array->stored = H5Dget_type(array->data);
    array->ragged = H5Tget_class(array->stored) == H5T_VLEN;
    hid_t stored = array->ragged ? H5Tget_super(array->stored) : H5Tcopy(array->stored);
    hid_t plain = H5Tget_class(stored) == H5T_ENUM ? H5Tget_super(stored) : H5Tcopy(stored);
    H5T_class_t kind = H5Tget_class(plain);
    size_t width = H5Tget_size(plain);
    array->type = (IntegerType){(int)width, H5Tget_sign(plain) == H5T_SGN_2,
                                H5Tget_order(plain) == H5T_ORDER_BE};
    bool whole = H5Tget_precision(plain) == 8 * width && H5Tget_size(stored) == width;
    hdf5_release(plain);
    hdf5_release(stored);
    if (kind != H5T_INTEGER || !whole || (width != 1 && width != 2 && width != 4 && width != 8))
        return fail(ERROR_INPUT, "/%s must be integers", array->name);
    return OK;
}

static Status check_shape(Hdf5Array *array) {
    hsize_t sizes[MAX_DIMENSIONS];
    array->space = H5Dget_space(array->data);
    int dimensions = array->dimensions = H5Sget_simple_extent_ndims(array->space);
    if (dimensions < 1 || dimensions > MAX_DIMENSIONS)
        return fail(ERROR_INPUT, "/%s has %d dimensions", array->name, dimensions);
    H5Sget_simple_extent_dims(array->space, sizes, NULL);
    double elements = 1;
    for (int i = 0; i < dimensions; i++)
        elements *= (double)sizes[i] + 1;
    if (elements > (double)MAX_ELEMENTS)
        return fail(ERROR_INPUT, "/%s claims %g values; it is damaged", array->name, elements);
    array->rows = dimensions > 1 ? (int64_t)sizes[0] : 1;
    array->planes = dimensions > 2 ? (int64_t)sizes[1] : 1;
    array->columns = (int64_t)sizes[dimensions - 1];
    return OK;
}

/* A chunk is held packed, and unpacked into a buffer that grows by doubling. */
static int64_t cache_bytes(const Hdf5Array *array) {
    hsize_t sizes[MAX_DIMENSIONS];
    hid_t creation = H5Dget_create_plist(array->data);
    int dimensions = H5Pget_chunk(creation, MAX_DIMENSIONS, sizes);
    hdf5_release(creation);
    int64_t width = array->ragged ? (int64_t)sizeof(hvl_t) : array->type.width;
    hsize_t chunk = (hsize_t)width;
    for (int i = 0; i < dimensions && i < MAX_DIMENSIONS; i++)
        chunk *= sizes[i];
    int64_t whole = array->rows * array->planes * array->columns * width;
    return 2 * min64(CACHE_BYTES, whole) + 3 * (int64_t)(chunk < UINT32_MAX ? chunk : UINT32_MAX);
}

Status hdf5_array_open_any(hid_t file, const char *const *names, Hdf5Array *array) {
    while (*names && !hdf5_has(file, *names))
        names++;
    *array = (Hdf5Array){.name = *names};
    if (!array->name)
        return OK;
    TRY(hdf5_check(array->data = H5Dopen2(file, array->name, H5P_DEFAULT), ERROR_INPUT,
                   path_format("open /%s", array->name).text));
    TRY(check_filters(array));
    if (array->compressed) {
        hid_t access = H5Pcreate(H5P_DATASET_ACCESS);
        H5Pset_chunk_cache(access, CACHE_SLOTS, CACHE_BYTES, 0);
        hdf5_release(array->data);
        array->data = H5Dopen2(file, array->name, access);
        hdf5_release(access);
    }
    TRY(check_type(array));
    TRY(check_shape(array));
    array->cache_bytes = array->compressed ? cache_bytes(array) : 0;
    return OK;
}

Status hdf5_array_open(hid_t file, const char *const *names, Hdf5Array *array) {
    TRY(hdf5_array_open_any(file, names, array));
    if (array->ragged)
        return fail(ERROR_INPUT,
                    "/%s has rows of varying length; pad them, and add an attention_mask",
                    array->name);
    return OK;
}

void hdf5_array_close(Hdf5Array *array) {
    hdf5_release(array->stored);
    hdf5_release(array->space);
    hdf5_release(array->data);
    array->stored = array->space = array->data = 0;
}

bool hdf5_array_locate(Hdf5Array *array, const File *file) {
    return !array->name ||
           (!array->compressed && array->planes == 1 &&
            hdf5_storage_find(array->data, array->type.width, file, &array->storage));
}

static void list_file(const char *path, Names *paths) {
    for (int i = 0; i < paths->count; i++)
        if (strcmp(paths->items[i], path) == 0)
            return;
    if (path_exists(path) && !path_is_folder(path))
        names_add(paths, path);
}

/* The library looks for a virtual data set's source beside the file, and then from here. */
static void list_source(const char *owner, const char *name, Names *paths) {
    Path beside = path_join(path_parent(owner).text, name);
    list_file(*name != '/' && path_exists(beside.text) ? beside.text : name, paths);
}

void hdf5_array_list_files(const Hdf5Array *array, Names *paths) {
    Path own = {""}, name = {""};
    if (!array->name || H5Fget_name(array->data, own.text, PATH_MAX) < 0)
        return;
    list_file(own.text, paths);
    hid_t creation = H5Dget_create_plist(array->data);
    size_t sources = 0;
    if (H5Pget_layout(creation) == H5D_VIRTUAL)
        H5Pget_virtual_count(creation, &sources);
    for (size_t i = 0; i < sources; i++)
        if (H5Pget_virtual_filename(creation, i, name.text, PATH_MAX) > 0)
            list_source(own.text, name.text, paths);
    for (int i = 0; i < H5Pget_external_count(creation); i++)
        if (H5Pget_external(creation, (unsigned)i, PATH_MAX, name.text, NULL, NULL) >= 0)
            list_file(name.text, paths);
    hdf5_release(creation);
}

/* The memory has the box's own shape, which spares the library from mapping value by value. */
static Status read_box(const Hdf5Array *array, int plane, Span rows, Span columns,
                       int64_t *values) {
    hsize_t start[MAX_DIMENSIONS] = {(hsize_t)rows.first, (hsize_t)plane};
    hsize_t size[MAX_DIMENSIONS] = {(hsize_t)rows.count, 1};
    start[array->dimensions - 1] = (hsize_t)columns.first;
    size[array->dimensions - 1] = (hsize_t)columns.count;
    hid_t memory = H5Screate_simple(array->dimensions, size, NULL);
    H5Sselect_hyperslab(array->space, H5S_SELECT_SET, start, NULL, size, NULL);
    Status status =
        hdf5_check(H5Dread(array->data, array->stored, memory, array->space, H5P_DEFAULT, values),
                   ERROR_INPUT, "read it");
    hdf5_release(memory);
    TRY(error_context(status, "/%s", array->name));
    integers_widen(array->type, values, rows.count * columns.count);
    return OK;
}

static Status read_open(const Hdf5Array *array, int plane, int64_t first, int64_t count,
                        int64_t *values) {
    hdf5_quiet();
    for (int64_t width = array->columns; count > 0;) {
        Span columns = {first % width, min64(count, width - first % width)};
        Span rows = {first / width, columns.count == width ? count / width : 1};
        TRY(read_box(array, plane, rows, columns, values));
        int64_t taken = rows.count * columns.count;
        values += taken, first += taken, count -= taken;
    }
    return OK;
}

/* The library knows what an unwritten chunk holds, and can say what is damaged. */
static Status open_and_read(const Hdf5Array *closed, int64_t first, int64_t count,
                            int64_t *values) {
    Status status;
    hid_t file;
    Hdf5Array array = {0};
    TRY_OR_DONE(hdf5_open(closed->storage.file->path, &file));
    TRY_OR_DONE(hdf5_array_open(file, (const char *const[]){closed->name, NULL}, &array));
    status = array.name && array.rows == closed->rows && array.columns == closed->columns
                 ? read_open(&array, 0, first, count, values)
                 : fail(ERROR_INPUT, "/%s changed while it was in use", closed->name);
done:
    hdf5_array_close(&array);
    hdf5_release(file);
    return status;
}

Status hdf5_array_read(const Hdf5Array *array, int plane, int64_t first, int64_t count,
                       int64_t *values) {
    if (array->data)
        return read_open(array, plane, first, count, values);
    if (!hdf5_storage_read(&array->storage, first, count, values))
        return open_and_read(array, first, count, values);
    integers_widen(array->type, values, count);
    return OK;
}
