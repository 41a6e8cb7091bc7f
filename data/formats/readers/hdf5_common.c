#include "data/formats/readers/hdf5_common.h"

void hdf5_quiet(void) {
    /* Its exit handler would try again to close a file that could not be written, and crash. */
    H5dont_atexit();
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
}

hid_t hdf5_access(void) {
    hdf5_quiet();
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_file_locking(access, false, true);
    /* Shuffled reads would fill a chunk cache, or the buffer that an array in one piece is read
     * through, with tokens that nobody asked for. */
    H5Pset_cache(access, 0, 0, 0, 1);
    H5Pset_sieve_buf_size(access, 0);
    return access;
}

Status hdf5_open(const char *path, hid_t *file) {
    hid_t access = hdf5_access();
    Status status =
        hdf5_check(*file = H5Fopen(path, H5F_ACC_RDONLY, access), ERROR_INPUT, "open it");
    hdf5_release(access);
    return status;
}

int64_t hdf5_user_block_bytes(hid_t data) {
    hsize_t bytes = 0;
    hid_t file = H5Iget_file_id(data), creation = H5Fget_create_plist(file);
    H5Pget_userblock(creation, &bytes);
    hdf5_release(creation);
    hdf5_release(file);
    return (int64_t)bytes;
}

static herr_t take_innermost(unsigned position, const H5E_error2_t *error, void *unused) {
    (void)unused;
    if (position == 0 && error->desc)
        error_set("%s", error->desc);
    return 0;
}

Status hdf5_check(int64_t result, Status status, const char *action) {
    if (result >= 0)
        return OK;
    error_set("HDF5 gave no reason");
    H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, take_innermost, NULL);
    H5Eclear2(H5E_DEFAULT);
    error_context(status, "cannot %s", action);
    return status;
}

void hdf5_release(hid_t id) {
    if (id > 0)
        H5Idec_ref(id);
}
