/* The unit of work: a reader fills it, a worker adds the ids, and the output takes it. */
#pragma once

#include "base/buffers.h"
#include "base/numbers.h"
#include "data/corpus/batches/source.h"

#define MAX_ROW_BYTES (128 * MIB)
enum { BATCH_BYTES = 224 << 10, BATCH_ROWS = 4096 };

/* Where something is in the input. An entry is a row, a text file, or a failure to read one. */
typedef struct {
    int64_t file, entry;
} Position;

typedef enum {
    DOCUMENT_TEXT,
    DOCUMENT_TOKENS,
    DOCUMENT_LABELLED, /* from here on they have a mask */
    DOCUMENT_COMPLETION,
    DOCUMENT_CHAT,
} DocumentKind;

/* Why an entry gives no document. */
typedef struct {
    char *message; /* NULL if all is well */
    Status status;
    bool fatal; /* it is not this entry's fault, so it is never skipped */
} Fault;

typedef struct {
    int64_t start, bytes, line; /* in the batch's text, and in the source */
    int64_t place;              /* how many rows begin before it on that line */
} RowSpan;

/* A row gives one, or several if it packs or wraps them. */
typedef struct {
    int row;
    DocumentKind kind;
    int64_t ids_end;
    bool packed;        /* it is followed by another that the same row had packed */
    bool split;         /* it is followed by another example of the same conversation or pair */
    bool paired;        /* it is a chosen answer, or the rejected one that follows that */
    bool unwanted;      /* the row says not to train on it, so it has no ids */
    unsigned omissions; /* of the row's last: what the chat template left out, as Examples has it */
    Fault fault;
} Document;

typedef enum { BATCH_OF_ROWS, BATCH_OF_TEXT, BATCH_OF_BAD_ROW, BATCH_OF_BAD_FILE } BatchKind;

typedef struct {
    BatchKind kind;
    Position position; /* of its first entry */
    Source source;
    Text text;
    RowSpan rows[BATCH_ROWS];
    int row_count;

    /* A piece of a text file. `text` begins with the `lead` last bytes of the piece before. */
    int64_t lead, line;
    bool first, last;
    Text state_before, state_after; /* the encoder's; see data/prepare/documents/pieces.h */

    Ids ids;
    Text mask; /* [ids] where rows have one */
    Document *documents;
    int64_t document_count;
    Names unused;     /* the rows' fields that were not read */
    uint64_t effects; /* see data/prepare/documents/effects.h */
    int64_t cuts;
    Fault fault;
} Batch;

/* Keeps this thread's message. */
static inline Fault fault_of(Status status, bool fatal) {
    return (Fault){status == OK ? NULL : memory_format("%s", error_message()), status, fatal};
}
