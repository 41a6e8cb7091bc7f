/* Writes documents into one HDF5 token shard. The same calls give the same bytes. */
#pragma once

#include "base/path.h"

Path shard_path(const char *folder, int64_t number);
/* The reverse, for a file's name; -1 for any other. */
int64_t shard_number(const char *name);
/* Whether the file says that Tessera wrote it. */
bool shard_is_ours(const char *path);

typedef struct {
    const char *tokenizer; /* its fingerprint, or NULL */
    bool wide;             /* ids take 32 bits, not 16 */
    bool masked;
    bool paired; /* as a TokenFile's */
} ShardFormat;

typedef struct ShardWriter ShardWriter;

/* Destroy it even if this fails. */
Status shard_writer_create(const char *path, const ShardFormat *format, ShardWriter **result);
void shard_writer_destroy(ShardWriter *writer);

/* `mask` has a byte for each token, if the shard is masked. */
Status shard_writer_add(ShardWriter *writer, const int32_t *tokens, const char *mask,
                        int64_t count);
/* Gives the tokens in the shard so far. */
int64_t shard_writer_end_document(ShardWriter *writer);
/* Forgets what has been added since the last document ended. */
Status shard_writer_drop_document(ShardWriter *writer);
int64_t shard_writer_documents(const ShardWriter *writer);

/* Records that the documents were packed so as not to see each other. */
void shard_writer_keep_apart(ShardWriter *writer);

/* Once for each pair: the row that it was made from, in words. */
void shard_writer_note_origin(ShardWriter *writer, const char *origin);

/* Closes and syncs the shard, or removes it if it has no document. */
Status shard_writer_finish(ShardWriter *writer);
