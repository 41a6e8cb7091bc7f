#include "data/masked_lm/stored/stored_source.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/random.h"
#include "data/masked_lm/masking.h"
#include "data/sampling/sampler.h"

/* A step may lie across two of the shuffle's windows. */
enum { KEPT_BLOCKS = 2 * SHUFFLED_BLOCKS };
/* Checkpoints hold the fingerprint, so this is part of their format. */
enum { SAMPLED_BLOCKS = 16 };
/* Of a tokenizer in memory; and of a block's values on their way from the file, for each token. */
enum { BYTES_A_WORD = 256, READING_BYTES_A_TOKEN = 64 };

typedef struct {
    ExampleBlock *block; /* made when it is first needed */
    int64_t number;      /* within the part */
    int64_t used;        /* when it last was; 0 if it holds nothing */
} Slot;

typedef struct {
    ExampleFiles files;
    EncoderLimits limits;
    Tokenizer *tokenizer; /* NULL unless the format needs it */
    Masker masker;
    Span part;
    int64_t seq_len;
    Slot slots[KEPT_BLOCKS];
    int64_t clock;
} StoredSource;

static void drop_blocks(StoredSource *source) {
    for (Slot *slot = source->slots; slot < source->slots + KEPT_BLOCKS; slot++) {
        example_block_destroy(slot->block);
        *slot = (Slot){0};
    }
}

static int64_t block_count(const StoredSource *source) {
    return divide_up(source->part.count, BLOCK_EXAMPLES);
}

/* It takes the place of the one that has been unused for longest. */
static Status get_block(StoredSource *source, int64_t number, const ExampleBlock **block) {
    Slot *chosen = source->slots;
    for (Slot *slot = source->slots; slot < source->slots + KEPT_BLOCKS; slot++) {
        if (slot->used && slot->number == number) {
            slot->used = ++source->clock;
            *block = slot->block;
            return OK;
        }
        chosen = slot->used < chosen->used ? slot : chosen;
    }
    if (!chosen->block)
        chosen->block = example_block_create(source->limits, source->seq_len);
    int64_t first = number * BLOCK_EXAMPLES;
    Span examples = {source->part.first + first, min64(BLOCK_EXAMPLES, source->part.count - first)};
    chosen->used = 0;
    TRY(example_files_read(&source->files, examples, chosen->block));
    *chosen = (Slot){chosen->block, number, ++source->clock};
    *block = chosen->block;
    return OK;
}

/* From blocks all along the part, so that most faults of a data set show before any work. */
static Status take_census(StoredSource *source, ExampleCensus *census) {
    int64_t blocks = block_count(source), sampled = min64(blocks, SAMPLED_BLOCKS);
    int64_t tokens = 0, examples = 0;
    *census = (ExampleCensus){
        .count = source->part.count,
        .fingerprint = random_bits((uint64_t)source->part.first, (uint64_t)source->part.count),
        .longest = source->files.longest,
        .block = BLOCK_EXAMPLES};
    for (int64_t i = 0; i < sampled; i++) {
        const ExampleBlock *block;
        TRY(get_block(source, i * (blocks - 1) / max64(sampled - 1, 1), &block));
        census->fingerprint = example_block_hash(block, census->fingerprint);
        tokens += block->starts[block->count];
        examples += block->count;
    }
    census->mean_length = (double)tokens / (double)examples;
    return OK;
}

static Status cut_source(void *state, const ExampleCut *cut, ExampleCensus *census) {
    StoredSource *source = state;
    Dataset *dataset = source->files.dataset;
    drop_blocks(source);
    source->seq_len = min64(cut->seq_len, source->limits.max_length);
    source->part = example_cut_part(cut, source->files.examples);
    if (source->part.count == 0)
        return fail(ERROR_INPUT, "that part of --split has none of the %lld examples of %s",
                    (long long)source->files.examples, dataset->name);
    return dataset_check(dataset, take_census(source, census), NULL);
}

static Status read_example(void *state, ExampleDraw draw, Example *example) {
    StoredSource *source = state;
    const ExampleBlock *block;
    TRY(get_block(source, draw.index / BLOCK_EXAMPLES, &block));
    example_block_get(block, (int)(draw.index % BLOCK_EXAMPLES), example);
    if (!source->files.masked)
        masker_apply(&source->masker, draw, example);
    return OK;
}

static Status check_source(void *state, Status reading, bool *read_again) {
    StoredSource *source = state;
    bool disturbed = false;
    dataset_watch_take_turn(&source->files.dataset->watch);
    TRY(dataset_check(source->files.dataset, reading, &disturbed));
    if (disturbed)
        drop_blocks(source);
    *read_again |= disturbed;
    return OK;
}

static void close_source(void *state) {
    StoredSource *source = state;
    drop_blocks(source);
    example_files_close(&source->files);
    masker_close(&source->masker);
    tokenizer_close(source->tokenizer);
    free(source);
}

static int64_t open_bytes(const void *state) {
    const StoredSource *source = state;
    return min64(KEPT_BLOCKS, block_count(source)) * example_block_bytes(source->seq_len) +
           BLOCK_EXAMPLES * max64(source->seq_len, source->files.longest) * READING_BYTES_A_TOKEN +
           source->files.open_bytes + masker_bytes(&source->masker) +
           source->masker.size * (int64_t)BYTES_A_WORD;
}

static void log_source(const void *state, const char *label) {
    const StoredSource *source = state;
    const char *name = source->files.dataset->name;
    if (source->files.labelled && !source->limits.next_sentence)
        log_info(
            "%s: the next-sentence labels of %s are not used, since the model has no such head",
            label, name);
    const Names *unused = &source->files.context.unused;
    Path list = {""};
    for (int i = 0; i < unused->count; i++)
        list = path_format("%s%s%.100s", list.text, i ? ", " : "", unused->items[i]);
    if (unused->count > 0)
        log_info("%s: %s also has %s, which %s not used", label, name, list.text,
                 unused->count == 1 ? "is" : "are");
    if (!source->files.masked)
        masker_log(&source->masker, label, name);
}

static const ExampleReader stored_reader = {.documents = 1,
                                            .cut = cut_source,
                                            .read = read_example,
                                            .close = close_source,
                                            .check = check_source,
                                            .open_bytes = open_bytes,
                                            .log = log_source};

Status stored_source_open(const char *name, const ExampleFormat *format, Reading reading,
                          EncoderInput *input, Dataset *dataset, ExampleSource *source) {
    StoredSource *stored = NEW(StoredSource, 1);
    *source = (ExampleSource){&stored_reader, stored};
    stored->limits = input->limits;
    stored->files.format = format;
    TRY(example_files_open(name, reading, dataset, &stored->files));
    dataset->hints.vocabulary = input->limits.vocabulary;
    if (!format->needs_tokenizer)
        return OK;
    TRY(error_context(masker_open(input, &stored->masker), "%s", name));
    FormatContext *context = &stored->files.context;
    context->tokenizer = stored->tokenizer = input->tokenizer;
    context->first = stored->masker.ids.first;
    context->separator = stored->masker.ids.separator;
    input->tokenizer = NULL;
    return OK;
}

bool stored_source_has_masks(const ExampleSource *source) {
    const StoredSource *stored = source->state;
    return stored->files.masked;
}
