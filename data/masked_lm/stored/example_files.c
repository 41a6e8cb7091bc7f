#include "data/masked_lm/stored/example_files.h"

#include <stdlib.h>

#include "base/sort.h"
#include "data/formats/listing.h"

#define MAX_EXAMPLES ((int64_t)1 << 36)

static const ExampleFormat *const formats[] = {&bert_hdf5_format, &lddl_format};

Status example_files_list(const char *name, const ExampleFormat *format, Selection *selection) {
    return listing_find_with(name, format->has_suffix, selection);
}

const ExampleFormat *example_files_format(const char *name) {
    const ExampleFormat *found = NULL;
    for (int i = 0; i < COUNT_OF(formats) && !found; i++) {
        Selection all = {.reading.legacy = true};
        if (example_files_list(name, formats[i], &all) == OK &&
            formats[i]->recognises(all.files.items[0]))
            found = formats[i];
        selection_free(&all);
    }
    return found;
}

static Status check_agreement(const ExampleFile *first, const ExampleFile *file) {
    if (file->masked == first->masked && file->labelled == first->labelled)
        return OK;
    return fail(ERROR_INPUT, "only one of %s and %s has %s; give each kind a --data of its own",
                first->path, file->path,
                file->masked != first->masked ? "masked positions" : "next-sentence labels");
}

static Status add_file(ExampleFiles *files, int index) {
    Status status;
    Names parts = {0};
    ExampleFile *file = &files->files[index];
    file->path = files->dataset->selection.files.items[index];
    names_add(&parts, file->path);
    TRY_OR_DONE(
        error_context(files->format->measure(&files->context, file, &parts), "%s", file->path));
    TRY_OR_DONE(check_agreement(files->files, file));
    if (file->examples < 0 || file->examples > MAX_EXAMPLES - files->examples)
        TRY_OR_DONE(fail(ERROR_INPUT, "%s claims %lld examples; it is damaged", file->path,
                         (long long)file->examples));
    files->starts[index + 1] = files->examples += file->examples;
    status = dataset_watch_add(&files->dataset->watch, index, &parts);
done:
    names_free(&parts);
    return status;
}

static void sum_up(ExampleFiles *files) {
    int64_t reading = 0;
    bool bounded = true;
    for (const ExampleFile *file = files->files; file < files->files + files->count; file++) {
        bounded &= file->longest > 0;
        files->longest = max64(files->longest, file->longest);
        reading = max64(reading, file->reading_bytes);
        files->open_bytes +=
            (int64_t)sizeof *file + 2 * file->mark_count * (int64_t)sizeof(int64_t);
    }
    files->open_bytes += reading;
    files->longest *= bounded;
    files->masked = files->files->masked;
    files->labelled = files->files->labelled;
    files->dataset->format = files->files->layout;
}

Status example_files_open(const char *name, Reading reading, Dataset *dataset,
                          ExampleFiles *files) {
    *dataset =
        (Dataset){.name = memory_format("%s", name), .selection.reading = reading, .zeros_at = -1};
    files->dataset = dataset;
    TRY(example_files_list(name, files->format, &dataset->selection));
    files->count = dataset->selection.files.count;
    files->files = NEW(ExampleFile, files->count);
    files->starts = NEW(int64_t, files->count + 1);
    dataset_watch_open(files->count, &dataset->watch);
    for (int i = 0; i < files->count; i++)
        TRY(add_file(files, i));
    sum_up(files);
    return files->examples > 0 ? OK : fail(ERROR_INPUT, "%s has no examples", name);
}

void example_files_close(ExampleFiles *files) {
    parquet_rows_close(&files->context.parquet);
    names_free(&files->context.unused);
    for (int i = 0; i < files->count; i++)
        free(files->files[i].marks);
    free(files->files);
    free(files->starts);
    *files = (ExampleFiles){0};
}

Status example_files_read(ExampleFiles *files, Span examples, ExampleBlock *block) {
    for (block->count = 0; block->count < examples.count;) {
        int64_t before = block->count, first = examples.first + before;
        int index = (int)last_not_above(files->starts, files->count, first);
        const ExampleFile *file = &files->files[index];
        Span own = {first - files->starts[index],
                    min64(examples.count - before, files->starts[index + 1] - first)};
        dataset_watch_note_read(&files->dataset->watch, index);
        TRY(error_context(files->format->read(&files->context, file, own, block), "%s",
                          file->path));
        if (block->count != before + own.count)
            return fail(ERROR_INPUT, "%s has fewer examples than it says; it is damaged",
                        file->path);
    }
    return OK;
}
