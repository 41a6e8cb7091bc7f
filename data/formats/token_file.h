/* One file of tokens, whatever its format, which is told from its content and its neighbours. Each
 * format is one file under formats/. */
#pragma once

#include "base/file.h"

/* The target of a position that is not trained on. */
enum { NO_TARGET = -1 };
enum { SNIFF_BYTES = 4096 };

typedef struct {
    int64_t first, count;
} Span;

/* How integers are stored. */
typedef struct {
    int width;
    bool is_signed, big_endian;
} IntegerType;

/* What the model and the user say of files that do not describe themselves. */
typedef struct {
    int64_t vocabulary;
    int width;   /* of bare tokens, in bytes; 0 if the user has not said */
    bool narrow; /* they are then 16 bits, and otherwise 32 */
} TokenHints;

typedef struct TokenFile TokenFile;

typedef struct {
    const char *name;
    /* `start` is the first SNIFF_BYTES, with zeros past the end. */
    bool (*recognises)(const char *path, const unsigned char *start);
    Status (*open)(TokenFile *file);
    /* Gives ids as they are stored, so that one out of range can be reported. */
    Status (*read)(TokenFile *file, int64_t first, int64_t count, int64_t *ids);
    /* Where there are `documents`. The spans are as stored; the caller checks them. */
    Status (*read_documents)(TokenFile *file, int64_t first, int64_t count, Span *spans);
    /* Where it is `masked`: these tokens, and what is to follow each or NO_TARGET. They lie in one
     * document and, unless the file is `shifted`, are not its last. `ids` has room for one more. */
    Status (*read_example)(TokenFile *file, int64_t first, int64_t count, int64_t *ids,
                           int64_t *targets);
    void (*close)(TokenFile *file); /* may be NULL */
    /* Refuses a file that records something which training would ignore. May be NULL. */
    Status (*check)(TokenFile *file);
} TokenFormat;

struct TokenFile {
    const TokenFormat *format;
    TokenHints hints;
    File file;
    void *state; /* the format's own; freed on closing */

    /* Set by the format's open(). */
    int64_t count;
    int64_t documents;  /* 0 where no boundaries are stored */
    bool masked;        /* its documents are examples, of which only some tokens are trained on */
    bool shifted;       /* the last token of a document has a target too */
    bool apart;         /* its documents are not to see each other, masked or not */
    bool caches;        /* it holds much memory while it is open */
    char tokenizer[32]; /* its fingerprint, if the file says */
    int64_t start;      /* of a flat array, for flat_read() */
    IntegerType type;
};

extern const TokenFormat hdf5_format, npy_format, megatron_format, llmc_format, datatrove_format,
    bare_format, synthetic_format;

#define SYNTHETIC_NAME "synthetic"

Status token_file_open(const char *path, TokenHints hints, TokenFile *file);
/* Does nothing to a file that is zeroed or already closed. */
void token_file_close(TokenFile *file);

/* Whether the file is text, an archive or a table, which `prepare` reads. */
bool token_file_is_raw(const char *path, TokenHints hints);

/* For the formats. */

/* Turns `count` integers at the start of `values` into int64_t, in place. */
void integers_widen(IntegerType type, int64_t *values, int64_t count);
Status flat_read(TokenFile *file, int64_t first, int64_t count, int64_t *ids);
/* Sets `count` from the file's size, and refuses a size that is not that of `promised` tokens or,
 * where that is negative, of a whole number of them. */
Status flat_measure(TokenFile *file, int64_t promised);
/* The `count` spans between count + 1 offsets, which may be any numbers. */
void spans_between(const int64_t *offsets, int64_t count, Span *spans);
/* The .bin of a Megatron data set that is named by its prefix or its .idx; otherwise `name`. */
Path megatron_tokens_path(const char *name);
