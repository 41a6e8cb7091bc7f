/* What a format of stored tokens provides. Each is one file in this folder, which defines a
 * NAME_format, and one line of DESCRIBED_FORMATS. */
#pragma once

#include "base/file.h"

/* The target of a position that is not trained on. */
enum { NO_TARGET = -1 };
enum { SNIFF_BYTES = 4096, MAX_SUFFIXES = 4 };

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
    /* Of its files in a folder, the usual one first, and of those beside one that describe it.
     * Unused places are NULL. */
    const char *suffixes[MAX_SUFFIXES], *side_suffixes[MAX_SUFFIXES];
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
    /* Adds the other files on which an open one depends. May be NULL. */
    void (*list_sides)(const TokenFile *file, Names *paths);
    void (*close)(TokenFile *file); /* may be NULL */
    /* Lets go of all that it holds but the state's own bytes, if it can go on reading through
     * `file` alone, and says whether it did. May be NULL. */
    bool (*detach)(TokenFile *file);
    /* Refuses a file that records something which training would ignore. May be NULL. */
    Status (*check)(TokenFile *file);
} TokenFormat;

struct TokenFile {
    const TokenFormat *format;
    TokenHints hints;
    File file;
    void *state;      /* the format's own; freed on closing */
    bool resting;     /* as token_file_rest() leaves it */
    FileStamp rested; /* what the file was like then */

    /* Set by the format's open(). */
    int64_t count;
    int64_t documents;   /* 0 where no boundaries are stored */
    bool masked;         /* its documents are examples, of which only some tokens are trained on */
    bool paired;         /* those come in twos: a chosen answer, and then the rejected one */
    bool shifted;        /* the last token of a document has a target too */
    bool apart;          /* its documents are not to see each other, masked or not */
    bool caches;         /* it holds much memory while it is open */
    int64_t open_bytes;  /* the most memory that it holds while it is open */
    int64_t state_bytes; /* and once it is detached */
    char tokenizer[32];  /* its fingerprint, if the file says */
    int64_t start;       /* of a flat array, for flat_read() */
    IntegerType type;
};

/* Those that can be told from a file or its neighbours, in the order in which they are tried. The
 * ones that a neighbour describes come first, since their own bytes may be anything. */
#define DESCRIBED_FORMATS(FORMAT)                                                                  \
    FORMAT(megatron)                                                                               \
    FORMAT(datatrove)                                                                              \
    FORMAT(hdf5)                                                                                   \
    FORMAT(npy)                                                                                    \
    FORMAT(llmc)

#define DECLARE_FORMAT(name) extern const TokenFormat name##_format;
DESCRIBED_FORMATS(DECLARE_FORMAT)
extern const TokenFormat bare_format, synthetic_format;

#define SYNTHETIC_NAME "synthetic"
