/* What a row means: text, tokens, a prompt with its completion, or a conversation. */
#pragma once

#include "data/chat/chat.h"
#include "data/corpus/batch.h"
#include "data/corpus/json_row.h"
#include "data/corpus/text_ends.h"

#define NEEDS_TOKENIZER                                                                            \
    "text needs a tokenizer; give prepare --tokenizer bytes, a tokenizer.json or a model's folder"

/* Where other tools' packing records a row's documents, besides the attention mask. */
#define BOUNDARY_FIELDS                                                                            \
    "seq_lengths", "seq_lens", "seq_start_id", "input_pos", "cu_seqlens", "cu_seq_lens_q",         \
        "position_ids", "document_ids", "sequence_ids", "segment_ids", "seq_idx"

typedef struct {
    TextEnds ends;     /* its tokenizer may be NULL */
    const char *field; /* may be NULL */
    const Chat *chat;
    const Failure *chat_failure; /* why `chat` cannot be used, if so */
    bool completions_as_chat;    /* even those that are plain strings */
    bool legacy;                 /* as a Reading's */
} RowSettings;

/* One thread's. */
typedef struct {
    const RowSettings *settings;
    TextEncoder *encoder;
    RowParser *parser;
    Batch *batch;

    /* Of the row in hand. */
    const Row *row;
    bool half_pairs; /* it had halves of surrogate pairs, which are now HALF_PAIR */
    DocumentKind kind;
    bool unwanted, fatal;
    const char *used[64];
    int used_count;
} RowReader;

/* Gives the batch the documents of its rows, each with its ids or its fault. An empty text has
 * neither. */
void rows_encode(RowReader *reader, Batch *batch);

/* The parts of rows_encode(). */

/* The ids since the last document are one. It lasts until the next is added. */
Document *rows_end_document(RowReader *reader);
/* Adds the ids and the mask of an example's text. */
Status rows_encode_marked(RowReader *reader, const Marked *marked);

/* Each adds the ids of one kind of row to the batch. */
Status token_row_read(RowReader *reader, const Value *row, const char *field);
/* `prompt` may be NULL; only the answers in `field` are trained on. */
Status chat_row_read(RowReader *reader, const Value *row, const char *prompt, const char *field);

/* A list of whole numbers, which the caller frees even if this fails; without items if absent. */
Status token_row_numbers(const Value *row, const char *field, Ids *numbers);
/* Sets `starts` where a document of a packed row begins. `kept` is false for padding. */
Status token_row_starts(RowReader *reader, const Value *row, const Ids *attention_mask,
                        const bool *kept, int64_t count, bool *starts);

typedef struct {
    const char *list;  /* the field that holds the rows; NULL if this is a row itself */
    const char *field; /* what --field is to those rows */
} Wrapped;

Status row_find_wrapped(const RowSettings *settings, const Value *row, Wrapped *wrapped);

/* Parses the reader's row, which must be an object. A failure names the line. */
Status row_syntax_parse(RowReader *reader, Value *row);
/* Refuses a text of the row that had half of a surrogate pair. */
Status row_syntax_check_text(const RowReader *reader, const char *text, int64_t bytes);
/* "a string", "null" and so on. */
const char *value_described(const Value *value);
