#include "data/masked_lm/passages.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/sort.h"

/* The documents of one mark, cut to the part. */
static Status read_documents(const Passages *passages, int64_t mark, Span *spans, int64_t *count) {
    Span part = passages->settings.part;
    *count = min64(MARK_DOCUMENTS, passages->documents.count - mark * MARK_DOCUMENTS);
    spans[0] = part;
    if (passages->dataset->documents > 0)
        TRY(dataset_read_documents(
            passages->dataset, passages->documents.first + mark * MARK_DOCUMENTS, *count, spans));
    for (Span *span = spans; span < spans + *count; span++) {
        int64_t first = max64(span->first, part.first);
        int64_t end = min64(span->first + span->count, part.first + part.count);
        *span = (Span){first, max64(end - first, 0)};
    }
    return OK;
}

static int64_t inner_length(const PassageSettings *settings, Span document) {
    return max64(document.count - settings->before - settings->after, 0);
}

static int64_t passages_in(const PassageSettings *settings, Span document) {
    return divide_up(inner_length(settings, document), settings->room);
}

/* Where passage `index` of a document begins, or the last one ends. */
static int64_t boundary(const PassageSettings *settings, Span document, int64_t index) {
    int64_t count = passages_in(settings, document);
    if (index == 0 || index == count)
        return document.first + (index ? document.count : 0);
    return document.first + settings->before +
           (int64_t)((__int128)inner_length(settings, document) * index / count);
}

Status passages_open(Dataset *dataset, const PassageSettings *settings, Passages *passages) {
    int64_t first = 0, last = 0;
    *passages = (Passages){.dataset = dataset, .settings = *settings};
    if (dataset->documents > 0) {
        TRY(dataset_find_document(dataset, settings->part.first, &first));
        TRY(dataset_find_document(dataset, settings->part.first + settings->part.count - 1, &last));
    }
    passages->documents = (Span){first, max64(last - first, 0) + 1};
    passages->mark_count = divide_up(passages->documents.count, MARK_DOCUMENTS);
    passages->marks = NEW(int64_t, passages->mark_count);
    for (int64_t mark = 0; mark < passages->mark_count; mark++) {
        Span spans[MARK_DOCUMENTS] = {0};
        int64_t count;
        TRY(read_documents(passages, mark, spans, &count));
        passages->marks[mark] = passages->count;
        for (int64_t i = 0; i < count; i++)
            passages->count += passages_in(settings, spans[i]);
    }
    return OK;
}

void passages_close(Passages *passages) {
    free(passages->marks);
    *passages = (Passages){0};
}

Status passages_find(const Passages *passages, int64_t index, Passage *passage) {
    const PassageSettings *settings = &passages->settings;
    Span spans[MARK_DOCUMENTS] = {0};
    int64_t count, mark = last_not_above(passages->marks, passages->mark_count, index);
    TRY(read_documents(passages, mark, spans, &count));
    index -= passages->marks[mark];
    for (const Span *span = spans; span < spans + count; span++) {
        if (index < passages_in(settings, *span)) {
            int64_t first = boundary(settings, *span, index);
            *passage = (Passage){{first, boundary(settings, *span, index + 1) - first}, *span};
            return OK;
        }
        index -= passages_in(settings, *span);
    }
    return fail(ERROR_INPUT, "%s changed while it was in use", passages->dataset->name);
}
