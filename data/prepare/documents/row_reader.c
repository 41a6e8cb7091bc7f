#include "data/prepare/documents/row_reader.h"

#include "data/corpus/json/json_repair.h"

Document *row_reader_end_document(RowReader *reader) {
    Batch *batch = reader->batch;
    APPEND(batch->documents, batch->document_count) = (Document){(int)(reader->row - batch->rows),
                                                                 reader->kind,
                                                                 batch->ids.count,
                                                                 .paired = reader->paired,
                                                                 .unwanted = reader->unwanted,
                                                                 .omissions = reader->omissions};
    return &batch->documents[batch->document_count - 1];
}

Status row_reader_end_side(RowReader *reader, int side, int64_t start) {
    const Batch *batch = reader->batch;
    int64_t targets = batch->ids.count - start - 1;
    reader->paired = true;
    if (reader->unwanted)
        return OK;
    if (targets < 1 || !memchr(batch->mask.data + start + 1, true, (size_t)targets))
        return fail(ERROR_INPUT, "\"%s\" has no token to score", pair_field(side));
    if (side == 0)
        row_reader_end_document(reader)->split = true;
    return OK;
}

Status row_reader_check_text(const RowReader *reader, const char *text, int64_t bytes) {
    if (reader->repairs.half_pairs && json_repair_had_half_pair(text, bytes))
        return fail(ERROR_INPUT, "invalid Unicode: the text has half of a surrogate pair, such as "
                                 "a \\ud83d that was cut from its emoji");
    return OK;
}

Status row_reader_encode_marked(RowReader *reader, const Marked *marked) {
    TRY(row_reader_check_text(reader, marked->text.data, marked->text.bytes));
    return marked_encode(marked, reader->encoder, &reader->batch->ids, &reader->batch->mask);
}
