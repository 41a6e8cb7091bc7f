/* What the readers of every kind of row share: the settings, one thread's tools, and the row in
 * hand. They add to the reader's batch. */
#pragma once

#include "data/chat/chat.h"
#include "data/corpus/batches/batch.h"
#include "data/corpus/json/columns.h"
#include "data/corpus/json/row_syntax.h"
#include "data/prepare/documents/effects.h"
#include "data/prepare/documents/text_ends.h"

typedef struct {
    TextEnds ends; /* its tokenizer may be NULL */
    const Columns *columns;
    const Chat *chat;
    const Failure *chat_failure; /* why `chat` cannot be used, if so */
    const char *template_text;   /* the chat's, or empty */
    TrainOn train_on;
    bool completions_as_chat; /* even those that are plain strings */
    bool bare_messages;       /* the template is given only their roles and contents */
    bool pairs;               /* every row is a pair of preferences, whatever else it has */
    bool legacy;              /* as a Reading's */
} RowReaderSettings;

/* One thread's. */
typedef struct {
    const RowReaderSettings *settings;
    TextEncoder *encoder;
    RowParser *parser;
    Batch *batch;

    /* Of the row in hand. */
    const RowSpan *row;
    Repairs repairs;
    DocumentKind kind;
    bool unwanted, fatal, paired;
    unsigned omissions;
    const char *used[64]; /* columns */
    int used_count;
} RowReader;

/* The ids since the last document are one. It lasts until the next is added. */
Document *row_reader_end_document(RowReader *reader);

enum { PAIR_SIDES = 2 };

/* The field of a pair's first document, or of its second. */
static inline const char *pair_field(int side) {
    return side == 0 ? "chosen" : "rejected";
}

/* The ids from `start` on are that side of a pair. It ends the first side's document. */
Status row_reader_end_side(RowReader *reader, int side, int64_t start);

/* Refuses a text of the row that had half of a surrogate pair. */
Status row_reader_check_text(const RowReader *reader, const char *text, int64_t bytes);
/* Checks an example's text, and adds its ids and its mask. */
Status row_reader_encode_marked(RowReader *reader, const Marked *marked);
