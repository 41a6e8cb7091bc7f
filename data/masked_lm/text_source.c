#include "data/masked_lm/text_source.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "data/masked_lm/passages.h"
#include "data/masked_lm/segments.h"

/* As in BERT's own preparation, a random segment is from the same document only if so many tries
 * have found no other. */
enum { DOCUMENT_TRIES = 10 };
enum { KEY_CUT, KEY_COIN, KEY_OTHER, KEY_OTHER_START };
/* A random segment is chosen within this many examples' worth of tokens. */
enum { OTHER_LENGTHS = 2 };

typedef struct {
    Dataset *dataset;
    EncoderLimits limits;
    Masker masker;
    Passages passages;
    int64_t seq_len;
    int32_t *own, *other; /* [seq_len] and [OTHER_LENGTHS · seq_len] */
} TextSource;

static bool is_frame(const TextSource *source, int32_t id) {
    return id == source->masker.ids.first || id == source->masker.ids.separator;
}

/* The first document stands for all. */
static Status find_frame(const TextSource *source, PassageSettings *settings) {
    Span first = {0, source->dataset->tokens};
    if (source->dataset->documents > 0)
        TRY(dataset_read_documents(source->dataset, 0, 1, &first));
    if (first.count < SINGLE_FRAME)
        return OK;
    int32_t begin, end;
    TRY(dataset_read(source->dataset, first.first, 1, &begin));
    TRY(dataset_read(source->dataset, first.first + first.count - 1, 1, &end));
    settings->before = is_frame(source, begin);
    settings->after = is_frame(source, end);
    return OK;
}

static Status open_passages(TextSource *source, PassageSettings *settings) {
    if (settings->part.count == 0)
        return OK;
    TRY(find_frame(source, settings));
    return passages_open(source->dataset, settings, &source->passages);
}

static Status cut_source(void *state, const ExampleCut *cut, ExampleCensus *census) {
    TextSource *source = state;
    Dataset *dataset = source->dataset;
    bool pairs = source->limits.next_sentence;
    int64_t frame = pairs ? PAIR_FRAME : SINGLE_FRAME, least = frame + 1 + pairs;
    if (cut->seq_len < least)
        return fail(ERROR_INPUT, "--seq-len must be %lld or more, to hold [CLS], [SEP] and text",
                    (long long)least);
    PassageSettings settings = {.part = example_cut_part(cut, dataset->tokens),
                                .room = cut->seq_len - frame};
    passages_close(&source->passages);
    TRY(dataset_check(dataset, open_passages(source, &settings), NULL));
    int64_t count = source->passages.count;
    if (count == 0)
        return fail(ERROR_INPUT, "%s%s has no text to make an example of", dataset->name,
                    settings.part.count < dataset->tokens ? ", in that part of --split," : "");
    source->seq_len = cut->seq_len;
    source->own = memory_resize(source->own, cut->seq_len, sizeof(int32_t));
    source->other = memory_resize(source->other, OTHER_LENGTHS * cut->seq_len, sizeof(int32_t));
    int64_t text =
        settings.part.count - source->passages.documents.count * (settings.before + settings.after);
    *census = (ExampleCensus){
        .count = count,
        .fingerprint = random_bits(random_bits(dataset->fingerprint, (uint64_t)settings.part.first),
                                   (uint64_t)settings.part.count),
        .mean_length =
            fmin(fmax((double)text / (double)count, 1), (double)settings.room) + (double)frame};
    return OK;
}

/* Leaves out what frames a document. Where those have no boundaries, a [SEP] may lie between two,
 * and it stays unless it would be taken for the middle of a pair. */
static Status read_text(const TextSource *source, Passage passage, int32_t *ids, Excerpt *text) {
    const Masker *masker = &source->masker;
    Span span = passage.tokens;
    int64_t kept = 0;
    TRY(dataset_read(source->dataset, span.first, span.count, ids));
    for (int64_t i = 0; i < span.count; i++) {
        if (ids[i] >= masker->size)
            return fail(ERROR_INPUT,
                        "%s: the token at offset %lld is %d, and the tokenizer has only %d ids; "
                        "give the --tokenizer that the data was made with",
                        source->dataset->name, (long long)(span.first + i), ids[i], masker->size);
        bool divides = ids[i] == masker->ids.separator && !source->limits.next_sentence &&
                       kept > 0 && i + 1 < span.count;
        if (divides || !is_frame(source, ids[i]))
            ids[kept++] = ids[i];
    }
    *text = (Excerpt){ids, kept, span.first == passage.document.first};
    return OK;
}

/* It is empty where there is no other passage. */
static Status read_other(const TextSource *source, int64_t index, Passage own, uint64_t key,
                         Excerpt *text) {
    uint64_t others = (uint64_t)source->passages.count - 1;
    *text = (Excerpt){0};
    if (others == 0)
        return OK;
    Passage other = own;
    for (uint64_t i = 0; i < DOCUMENT_TRIES && other.document.first == own.document.first; i++) {
        int64_t drawn = (int64_t)(random_bits(key, i) % others);
        TRY(passages_find(&source->passages, drawn + (drawn >= index), &other));
    }
    bool precedes =
        other.document.first == own.document.first && other.tokens.first < own.tokens.first;
    int64_t end = precedes ? own.tokens.first : other.document.first + other.document.count;
    other.tokens.count = min64(end - other.tokens.first, OTHER_LENGTHS * source->seq_len);
    return read_text(source, other, source->other, text);
}

static void add_segment(const TextSource *source, Excerpt segment, int32_t type, Example *example) {
    int32_t *length = &example->lengths[0];
    for (int64_t i = 0; i <= segment.count; i++, ++*length) {
        example->ids[*length] = i < segment.count ? segment.ids[i] : source->masker.ids.separator;
        example->types[*length] = type < source->limits.token_types ? type : 0;
    }
}

static Status add_pair(const TextSource *source, ExampleDraw draw, Passage passage, Excerpt text,
                       Example *example) {
    const Masker *masker = &source->masker;
    uint64_t key = draw_key(draw, DRAW_PAIR);
    int64_t cut = segment_start(masker, text, 1, text.count - 1, random_key(key, KEY_CUT));
    Excerpt first = {text.ids, cut, false}, second = {text.ids + cut, text.count - cut, false};
    Excerpt other = {0};
    if (random_key(key, KEY_COIN) & 1)
        TRY(read_other(source, draw.index, passage, random_key(key, KEY_OTHER), &other));
    if (other.count > 0)
        second = segment_imitate(masker, other, second, source->passages.settings.room - cut,
                                 random_key(key, KEY_OTHER_START));
    example->label = other.count > 0 ? NEXT_IS_RANDOM : NEXT_IS_TRUE;
    add_segment(source, first, 0, example);
    add_segment(source, second, 1, example);
    return OK;
}

static Status read_example(void *state, ExampleDraw draw, Example *example) {
    const TextSource *source = state;
    Passage passage;
    Excerpt text;
    TRY(passages_find(&source->passages, draw.index, &passage));
    TRY(read_text(source, passage, source->own, &text));
    /* A document that lacks the first one's frame may have a token or two too many. */
    text.count = min64(text.count, source->passages.settings.room);
    example->ids[0] = source->masker.ids.first;
    example->lengths[0] = 1;
    if (source->limits.next_sentence && text.count > 1)
        TRY(add_pair(source, draw, passage, text, example));
    else
        add_segment(source, text, 0, example);
    masker_apply(&source->masker, draw, example);
    return OK;
}

static void close_source(void *state) {
    TextSource *source = state;
    passages_close(&source->passages);
    masker_close(&source->masker);
    free(source->own);
    free(source->other);
    free(source);
}

static int64_t open_bytes(const void *state) {
    const TextSource *source = state;
    return source->passages.mark_count * (int64_t)sizeof(int64_t) + masker_bytes(&source->masker) +
           (1 + OTHER_LENGTHS) * source->seq_len * (int64_t)sizeof(int32_t);
}

static void log_source(const void *state, const char *label) {
    const TextSource *source = state;
    masker_log(&source->masker, label, source->dataset->name);
}

static const ExampleReader text_reader = {.documents = 1,
                                          .cut = cut_source,
                                          .read = read_example,
                                          .close = close_source,
                                          .open_bytes = open_bytes,
                                          .log = log_source};

Status text_source_open(Dataset *dataset, const EncoderInput *input, ExampleSource *source) {
    TextSource *text = NEW(TextSource, 1);
    *text = (TextSource){.dataset = dataset, .limits = input->limits};
    *source = (ExampleSource){&text_reader, text};
    if (dataset->masked)
        return fail(ERROR_INPUT,
                    "%s has chats, completions, labels or a mask, which are for next-token "
                    "training; masked-lm takes plain text or tokens, or BERT's HDF5 with "
                    "masked_lm_positions and masked_lm_ids",
                    dataset->name);
    if (strcmp(dataset->name, SYNTHETIC_NAME) == 0)
        return masker_open_synthetic(input, &text->masker);
    return error_context(masker_open(input, &text->masker), "%s", dataset->name);
}
