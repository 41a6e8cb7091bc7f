#include "data/prepare/output.h"

#include <math.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/random.h"
#include "data/prepare/documents/row_fields.h"
#include "data/prepare/documents/row_shapes.h"

/* A shard's offsets wait in memory until it is closed. */
enum { MAX_SHARD_DOCUMENTS = 1 << 22, MAX_WARNINGS = 10 };

/* One document at random from each run of 1 / share, so that a small corpus has its share too. */
static bool is_held_out(double share, int64_t document) {
    if (share == 0)
        return false;
    double run = floor((double)document * share);
    double first = ceil(run / share), size = ceil((run + 1) / share) - first;
    return (double)document == first + floor(size * random_uniform(0, (uint64_t)run));
}

static bool is_masked(int64_t kinds) {
    return kinds >= 1 << DOCUMENT_LABELLED;
}

static Status close_shards(Output *output) {
    for (int part = 0; part < PART_COUNT; part++) {
        ShardWriter *writer = output->writers[part];
        if (!writer)
            continue;
        TRY(shard_writer_finish(writer));
        output->progress->shards[part] += shard_writer_documents(writer) > 0;
        shard_writer_destroy(writer);
        output->writers[part] = NULL;
    }
    return OK;
}

/* Both parts' shards end together, so that all before `next` is in closed ones. */
static Status checkpoint(Output *output, Position next) {
    TRY(close_shards(output));
    output->progress->next = next;
    return folder_record(output->folder, output->progress);
}

static Status begin_document(Output *output, DocumentKind kind, bool paired, const Source *source,
                             int64_t line) {
    PrepareProgress *progress = output->progress;
    const Tokenizer *tokenizer = output->rows->ends.tokenizer;
    bool masked = is_masked(1 << kind);
    if (progress->kinds && paired != (progress->pairs > 0))
        return fail(
            ERROR_INPUT,
            "%s: %s %lld: this is %s, but what came before it %s. Prepare the two kinds separately",
            source->name.text, source->unit, (long long)line,
            paired ? "a pair of preferences" : "not a pair of preferences",
            paired ? "is not" : "is");
    if (progress->kinds && masked != is_masked(progress->kinds))
        return fail(
            ERROR_INPUT,
            "%s: %s %lld: this is %s, but what came before it is not. Prepare the two kinds "
            "separately, and give train each folder with --data",
            source->name.text, source->unit, (long long)line,
            masked ? "an example with a loss mask" : "a plain document, with no loss mask");
    if (!progress->kinds) /* a text that was dropped may have opened a shard of the other kind */
        TRY(close_shards(output));
    if (!output->keeps_part)
        output->part =
            is_held_out(output->holdout, progress->documents[PART_TRAINING] +
                                             progress->documents[PART_HOLDOUT] - progress->further);
    int part = output->part;
    output->document_tokens = 0;
    if (output->writers[part])
        return OK;
    Path place = folder_part(output->folder, part);
    TRY(folder_create(place.text));
    ShardFormat format = {.tokenizer = tokenizer ? tokenizer_fingerprint(tokenizer) : NULL,
                          .wide = tokenizer ? tokenizer_size(tokenizer) > 1 << 16 : progress->wide,
                          .masked = masked,
                          .paired = paired};
    return shard_writer_create(shard_path(place.text, progress->shards[part]).text, &format,
                               &output->writers[part]);
}

static Status add_ids(Output *output, const int32_t *ids, const char *mask, int64_t count) {
    output->document_tokens += count;
    return shard_writer_add(output->writers[output->part], ids, mask, count);
}

static void end_document(Output *output, DocumentKind kind) {
    if (output->document_tokens == 0) {
        output->progress->empty++;
        return;
    }
    ShardWriter *writer = output->writers[output->part];
    output->progress->kinds |= 1 << kind;
    output->progress->documents[output->part]++;
    output->progress->tokens[output->part] += output->document_tokens;
    output->full |= shard_writer_end_document(writer) >= output->shard_tokens ||
                    shard_writer_documents(writer) >= MAX_SHARD_DOCUMENTS;
}

/* A shard never ends within an entry, because a later launch carries on from one. */
static Status end_entry(Output *output, Position position) {
    bool full = output->full;
    output->full = false;
    return full ? checkpoint(output, (Position){position.file, position.entry + 1}) : OK;
}

/* For the failure in this thread's message. */
static Status skip(Output *output, Status status, int64_t *count) {
    if (!output->skips)
        return status;
    failure_keep(&output->first_skipped, status);
    ++*count;
    int64_t total = output->progress->skipped_rows + output->progress->skipped_files;
    if (total <= MAX_WARNINGS)
        log_warning("skipping %s%s", error_message(),
                    total == MAX_WARNINGS ? " (any more are only counted)" : "");
    return OK;
}

static Status take_fault(Output *output, const Fault *fault, int64_t *count) {
    error_set("%s", fault->message);
    return fault->fatal ? fault->status : skip(output, fault->status, count);
}

/* Without a tokenizer the largest id is not known ahead, so shards are wide from the first that
 * needs it. */
static Status widen(Output *output, const int32_t *ids, int64_t count, Position position) {
    for (int64_t i = 0; i < count && !output->rows->ends.tokenizer && !output->progress->wide; i++)
        if (ids[i] > UINT16_MAX) {
            output->progress->wide = true;
            return output->progress->kinds ? checkpoint(output, position) : OK;
        }
    return OK;
}

static int64_t first_id(const Batch *batch, const Document *document) {
    return document > batch->documents ? document[-1].ids_end : 0;
}

/* The origin leaves out the folder, so that the shards do not depend on where the corpus lies. */
static void begin_pair(Output *output, const Source *source, const RowSpan *row) {
    Path place = row->place > 0 ? path_format(": row %lld", (long long)row->place + 1) : (Path){""};
    shard_writer_note_origin(output->writers[output->part],
                             path_format("%s: %s %lld%s", path_name(source->name.text).text,
                                         source->unit, (long long)row->line, place.text)
                                 .text);
    output->progress->pairs++;
}

static Status take_document(Output *output, const Batch *batch, const Document *document) {
    PrepareProgress *progress = output->progress;
    if (document->fault.message)
        return take_fault(output, &document->fault, &progress->skipped_rows);
    int64_t start = first_id(batch, document), count = document->ids_end - start, trained = 0;
    if (count == 0) {
        ++*(document->unwanted ? &progress->unwanted : &progress->empty);
        return OK;
    }
    const char *mask = is_masked(1 << document->kind) ? batch->mask.data + start : NULL;
    TRY(begin_document(output, document->kind, document->paired, &batch->source,
                       batch->rows[document->row].line));
    if (document->paired && document->split)
        begin_pair(output, &batch->source, &batch->rows[document->row]);
    TRY(add_ids(output, batch->ids.items + start, mask, count));
    for (int64_t i = 0; mask && i < count; i++)
        trained += mask[i];
    if (document->packed)
        shard_writer_keep_apart(output->writers[output->part]);
    progress->trained += trained;
    progress->without_target += mask && trained == mask[0];
    for (Omission omission = 0; omission < OMISSION_COUNT; omission++)
        progress->omitted[omission] += document->omissions >> omission & 1;
    end_document(output, document->kind);
    progress->further += output->keeps_part;
    output->keeps_part = document->split;
    return OK;
}

static Status take_rows(Output *output, const Batch *batch) {
    output->progress->effects |= batch->kind == BATCH_OF_ROWS ? batch->effects : 0;
    for (int64_t first = 0, end = 0; first < batch->document_count; first = end) {
        const Document *documents = batch->documents;
        while (end < batch->document_count && documents[end].row == documents[first].row)
            end++;
        Position position = {batch->position.file, batch->position.entry + documents[first].row};
        int64_t start = first_id(batch, &documents[first]);
        if (documents[end - 1].ids_end > start)
            TRY(widen(output, batch->ids.items + start, documents[end - 1].ids_end - start,
                      position));
        for (int64_t i = first; i < end; i++)
            TRY(take_document(output, batch, &documents[i]));
        output->progress->divided += end - first > 1 && !documents[first].split;
        TRY(end_entry(output, position));
    }
    for (int i = 0; i < batch->unused.count; i++)
        unused_fields_add(&output->unused, batch->unused.items[i]);
    return OK;
}

static Status abandon_text(Output *output) {
    bool begun = output->in_text;
    output->in_text = false;
    return begun ? shard_writer_drop_document(output->writers[output->part]) : OK;
}

static Status take_piece(Output *output, Batch *batch) {
    const Tokenizer *tokenizer = output->rows->ends.tokenizer;
    if (!tokenizer)
        return fail(ERROR_INPUT, "%s: " NEEDS_TOKENIZER, batch->source.name.text);
    if (output->drops_text) {
        output->drops_text = !batch->last;
        return OK;
    }
    output->joiner.tokenizer = tokenizer;
    Status status = joiner_take(&output->joiner, batch);
    if (status != OK) {
        TRY(skip(output, status, &output->progress->skipped_files));
        output->drops_text = !batch->last;
        return abandon_text(output);
    }
    if (batch->first)
        TRY(begin_document(output, DOCUMENT_TEXT, false, &batch->source, 1));
    if (batch->first || batch->last) {
        void (*add_ends)(const TextEnds *, Ids *, Text *, int64_t) = !batch->last    ? text_begin
                                                                     : !batch->first ? text_end
                                                                                     : text_wrap;
        add_ends(&output->rows->ends, &batch->ids, NULL, 0);
    }
    output->in_text = !batch->last;
    TRY(add_ids(output, batch->ids.items, NULL, batch->ids.count));
    if (!batch->last)
        return OK;
    end_document(output, DOCUMENT_TEXT);
    return end_entry(output, batch->position);
}

static Status take_bad_file(Output *output, const Batch *batch) {
    int64_t counted_before = 0;
    int64_t *count = output->drops_text ? &counted_before : &output->progress->skipped_files;
    output->drops_text = false;
    TRY(take_fault(output, &batch->fault, count));
    return abandon_text(output);
}

Status output_take(Output *output, Batch *batch) {
    if (batch->kind == BATCH_OF_BAD_ROW)
        return take_fault(output, &batch->fault, &output->progress->skipped_rows);
    if (batch->kind == BATCH_OF_BAD_FILE)
        return take_bad_file(output, batch);
    if (batch->kind == BATCH_OF_TEXT)
        TRY(take_piece(output, batch));
    TRY(take_rows(output, batch));
    output->progress->cuts += batch->cuts;
    return OK;
}

Status output_finish(Output *output) {
    return close_shards(output);
}

void output_free(Output *output) {
    for (int part = 0; part < PART_COUNT; part++)
        shard_writer_destroy(output->writers[part]);
    joiner_free(&output->joiner);
    names_free(&output->unused);
}
