/* What the reader and the writer of HDF5 token shards share. One thread uses HDF5 at a time. */
#pragma once

#include <hdf5.h>

#include "base/error.h"

/* Only shards of pairs have the second, so that no earlier release trains on both answers. */
enum { SHARD_FORMAT_VERSION = 1, PAIRS_FORMAT_VERSION = 2 };

#define TOKENS_DATASET "tokens"
#define OFFSETS_DATASET "document_offsets"
/* Bytes, with a line for each pair that names the row which it was made from. */
#define ORIGINS_DATASET "pair_origins"
#define VERSION_ATTRIBUTE "tessera_format"
#define TOKENIZER_ATTRIBUTE "tokenizer"
#define APART_ATTRIBUTE "documents_apart"

/* File access without locks, which many cluster file systems lack, and with the library's own error
 * printing off for this thread. The caller closes it. */
hid_t hdf5_access(void);
void hdf5_quiet(void);
/* For reading, with that access. */
Status hdf5_open(const char *path, hid_t *file);

/* Of the file that holds a data set. Addresses within the file count from there. */
int64_t hdf5_user_block_bytes(hid_t data);

/* Passes a result that is not negative; otherwise fails with "cannot `action`" and HDF5's reason.
 */
Status hdf5_check(int64_t result, Status status, const char *action);

/* Closes an identifier of any kind, if it is valid. */
void hdf5_release(hid_t id);
