#include "data/sampling/loader.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/sort.h"
#include "data/sampling/example_batch.h"

enum { DEPTH = 4 };

/* An evaluation's loader runs beside training's, and HDF5 need not be safe for threads. */
static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER;

struct Loader {
    Rows *sources;
    LoaderSettings settings;
    int64_t capacity; /* of a micro-batch, in elements */
    int32_t *batches; /* [DEPTH, capacity] */
    int32_t *scratch; /* [tokens] */
    int32_t *whole;   /* [LOADER_ARRAYS, seq_len]: a row before it is cut short */
    ExampleBatch examples;
    LoadedBatch loaded[DEPTH];
    BatchCounts step;
    bool *is_unchecked; /* by source: it has been read since its last check */
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    int64_t made, taken;
    bool stopping;
    Failure failure; /* of micro-batch `made` */
};

int64_t loader_bytes(const BatchFormat *format, int64_t seq_len) {
    int64_t longest = batch_longest_row(format, seq_len);
    int64_t elements = (DEPTH + 1) * batch_elements(format, longest) + batch_rows(format) * longest;
    return elements * (int64_t)sizeof(int32_t) +
           (format->documents ? example_batch_bytes(format, seq_len) : 0);
}

static int32_t *batch_at(const Loader *loader, int64_t index) {
    return loader->batches + index % DEPTH * loader->capacity;
}

static int64_t loader_micro_batches(const LoaderSettings *settings, int64_t step) {
    return divide_up(phase_step_size(settings->phase, step).samples,
                     settings->format.samples * settings->ranks);
}

static Row row_at(int32_t *first, int64_t stride) {
    return (Row){first + LOADER_INPUTS * stride, first + LOADER_TARGETS * stride,
                 first + LOADER_STARTS * stride, first + LOADER_ENDS * stride};
}

static Status check_source(Loader *loader, int source, Status status, bool *read_again) {
    loader->is_unchecked[source] = false;
    pthread_mutex_lock(&reading);
    status = rows_check(&loader->sources[source], status, read_again);
    pthread_mutex_unlock(&reading);
    return status;
}

static Status read_row(Loader *loader, Sample sample, int64_t length, Row row, bool *read_again) {
    int64_t full = loader->settings.phase->seq_len;
    Row whole = length == full ? row : row_at(loader->whole, full);
    pthread_mutex_lock(&reading);
    Status status = rows_read(&loader->sources[sample.source], sample.row, whole);
    pthread_mutex_unlock(&reading);
    if (status != OK)
        return check_source(loader, sample.source, status, read_again);
    loader->is_unchecked[sample.source] = true;
    for (int64_t i = 0; i < length && length < full; i++) {
        row.inputs[i] = whole.inputs[i];
        row.targets[i] = whole.targets[i];
        row.starts[i] = whole.starts[i];
        row.ends[i] = (int32_t)min64(whole.ends[i], length);
    }
    return OK;
}

/* The place in the global batch of sample `i` of this rank's micro-batch `index`. */
static int64_t place_of(const LoaderSettings *settings, int64_t index, int64_t i) {
    return (index * settings->format.samples + i) * settings->ranks + settings->rank;
}

static LoadedBatch *being_made(Loader *loader) {
    return &loader->loaded[loader->made % DEPTH];
}

static Status read_rows(Loader *loader, int64_t step, int64_t index, bool *read_again) {
    const LoaderSettings *settings = &loader->settings;
    StepSize size = phase_step_size(settings->phase, step);
    int64_t rows = settings->format.samples, tokens = rows * size.seq_len;
    int32_t *batch = batch_at(loader, loader->made), *lengths = batch + LOADER_ARRAYS * tokens;
    LoadedBatch *loaded = being_made(loader);
    *loaded = (LoadedBatch){.seq_len = size.seq_len};
    for (int64_t i = 0; i < rows; i++) {
        Row row = row_at(batch + i * size.seq_len, tokens);
        int64_t place = place_of(settings, index, i);
        if (place < size.samples) {
            Sample sample = phase_sample(settings->phase, step, place);
            TRY(read_row(loader, sample, size.seq_len, row, read_again));
            loaded->samples++;
            lengths[i] = (int32_t)min64(loader->sources[sample.source].filled, size.seq_len);
        } else {
            row_pad(row, 0, size.seq_len);
            lengths[i] = 0;
        }
        loaded->tokens += lengths[i];
    }
    return OK;
}

static Status read_example(Loader *loader, Sample sample, int64_t place, bool *read_again) {
    ExampleDraw draw = {sample.row, sample.epoch, (uint64_t)loader->settings.phase->seed};
    Example example = example_batch_room(&loader->examples);
    pthread_mutex_lock(&reading);
    Status status = rows_read_example(&loader->sources[sample.source], draw, &example);
    pthread_mutex_unlock(&reading);
    if (status != OK)
        return check_source(loader, sample.source, status, read_again);
    loader->is_unchecked[sample.source] = true;
    example_batch_add(&loader->examples, &example, place);
    return OK;
}

static Status read_examples(Loader *loader, int64_t step, int64_t index, bool *read_again) {
    const LoaderSettings *settings = &loader->settings;
    int64_t samples = phase_step_size(settings->phase, step).samples;
    loader->examples.count = 0;
    for (int64_t i = 0; i < settings->format.samples; i++) {
        int64_t place = place_of(settings, index, i);
        if (place < samples)
            TRY(read_example(loader, phase_sample(settings->phase, step, place), place,
                             read_again));
    }
    *being_made(loader) = example_batch_write(&loader->examples, batch_at(loader, loader->made));
    return OK;
}

static int64_t tokens_being_made(Loader *loader) {
    return batch_rows(&loader->settings.format) * being_made(loader)->seq_len;
}

static Status read_batch(Loader *loader, int64_t step, int64_t index, bool *read_again) {
    const LoaderSettings *settings = &loader->settings;
    TRY((settings->format.documents ? read_examples : read_rows)(loader, step, index, read_again));
    for (int source = 0; source < settings->phase->source_count; source++)
        if (loader->is_unchecked[source])
            TRY(check_source(loader, source, OK, read_again));
    return OK;
}

/* No micro-batch leaves the loader unless its files were unchanged after it had been read. */
static Status make_batch(Loader *loader, int64_t step, int64_t index) {
    for (bool read_again = true; read_again;) {
        read_again = false;
        TRY(read_batch(loader, step, index, &read_again));
    }
    return OK;
}

static int64_t count_wanted(Loader *loader, int array) {
    int64_t tokens = tokens_being_made(loader), count = 0;
    const int32_t *values = batch_at(loader, loader->made) + array * tokens;
    for (int64_t i = 0; i < tokens; i++)
        count += values[i] != NO_TARGET;
    return count;
}

static int64_t count_kept(Loader *loader, int64_t step) {
    const LoaderSettings *settings = &loader->settings;
    const BatchFormat *format = &settings->format;
    const int32_t *bounds =
        batch_at(loader, loader->made) + batch_table_offset(format, being_made(loader)->seq_len);
    int64_t most = drop_schedule_kept(settings->dropping, settings->phase->seq_len, step),
            count = 0;
    for (int64_t i = 0; i < format->samples * format->documents; i++)
        count += min64(bounds[i + 1] - bounds[i], most);
    return count;
}

/* It goes backward, and so leaves the step's first micro-batch made. */
static Status count_step(Loader *loader, int64_t step) {
    BatchCounts *counts = &loader->step;
    *counts = (BatchCounts){0};
    for (int64_t index = loader_micro_batches(&loader->settings, step) - 1; index >= 0; index--) {
        TRY(make_batch(loader, step, index));
        counts->targets += (double)count_wanted(loader, LOADER_TARGETS);
        counts->samples += (double)being_made(loader)->samples;
        counts->tokens += (double)being_made(loader)->tokens;
        counts->kept += (double)count_kept(loader, step);
        if (loader->settings.format.documents)
            counts->labels += (double)count_wanted(loader, LOADER_LABELS);
    }
    return OK;
}

static Status make_next(Loader *loader, int64_t step, int64_t index) {
    TRY(loader->settings.counts && index == 0 ? count_step(loader, step)
                                              : make_batch(loader, step, index));
    int32_t *batch = batch_at(loader, loader->made);
    int64_t tokens = tokens_being_made(loader);
    sort_places(batch + LOADER_INPUTS * tokens, (int32_t)tokens, batch + LOADER_ORDER * tokens,
                loader->scratch);
    being_made(loader)->step = loader->step;
    return OK;
}

/* Unlocks first, or the thread that wakes would go back to sleep on the mutex. */
static void unlock_and_wake(Loader *loader) {
    pthread_mutex_unlock(&loader->mutex);
    pthread_cond_broadcast(&loader->changed);
}

/* False if the loader is to stop. */
static bool wait_for_room(Loader *loader) {
    pthread_mutex_lock(&loader->mutex);
    while (loader->made - loader->taken == DEPTH && !loader->stopping)
        pthread_cond_wait(&loader->changed, &loader->mutex);
    bool room = !loader->stopping;
    pthread_mutex_unlock(&loader->mutex);
    return room;
}

static void *run_loader(void *argument) {
    Loader *loader = argument;
    const LoaderSettings *settings = &loader->settings;
    int64_t step = settings->first_step, index = 0;
    for (Status status = OK;
         status == OK && step <= settings->last_step && wait_for_room(loader);) {
        status = make_next(loader, step, index);
        if (++index == loader_micro_batches(settings, step))
            step++, index = 0;
        pthread_mutex_lock(&loader->mutex);
        failure_keep(&loader->failure, status);
        loader->made += status == OK;
        unlock_and_wake(loader);
    }
    return NULL;
}

static void loader_free(Loader *loader) {
    free(loader->batches);
    free(loader->scratch);
    free(loader->whole);
    example_batch_free(&loader->examples);
    free(loader->is_unchecked);
    free(loader);
}

Status loader_start(Rows *sources, const LoaderSettings *settings, Loader **loader) {
    const BatchFormat *format = &settings->format;
    int64_t longest = batch_longest_row(format, settings->phase->seq_len);
    int64_t tokens = batch_rows(format) * longest, capacity = batch_elements(format, longest);
    Loader *started = NEW(Loader, 1);
    *started = (Loader){.sources = sources,
                        .settings = *settings,
                        .capacity = capacity,
                        .is_unchecked = NEW(bool, settings->phase->source_count),
                        .batches = NEW(int32_t, DEPTH * capacity),
                        .whole = NEW(int32_t, LOADER_ARRAYS * settings->phase->seq_len),
                        .scratch = NEW(int32_t, tokens)};
    if (format->documents)
        started->examples = example_batch_make(format, settings->phase->seq_len);
    pthread_mutex_init(&started->mutex, NULL);
    clock_condition_init(&started->changed);
    if (pthread_create(&started->thread, NULL, run_loader, started) != 0) {
        loader_free(started);
        return fail(ERROR_SYSTEM, "cannot start the data thread");
    }
    *loader = started;
    return OK;
}

void loader_stop(Loader *loader) {
    if (!loader)
        return;
    pthread_mutex_lock(&loader->mutex);
    loader->stopping = true;
    unlock_and_wake(loader);
    pthread_join(loader->thread, NULL);
    loader_free(loader);
}

Status loader_next(Loader *loader, int32_t *to, LoadedBatch *loaded) {
    Status status = OK;
    double deadline = clock_now() + loader->settings.timeout;
    pthread_mutex_lock(&loader->mutex);
    while (loader->taken == loader->made && status == OK) {
        status = failure_raise(&loader->failure);
        if (status == OK && !clock_wait(&loader->changed, &loader->mutex, deadline))
            status = fail(ERROR_SYSTEM, "reading the data has stalled for %g s",
                          loader->settings.timeout);
    }
    if (status == OK) {
        *loaded = loader->loaded[loader->taken % DEPTH];
        memcpy(to, batch_at(loader, loader->taken++),
               (size_t)batch_elements(&loader->settings.format, loaded->seq_len) * sizeof *to);
    }
    unlock_and_wake(loader);
    return status;
}
