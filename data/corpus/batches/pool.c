#include "data/corpus/batches/pool.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

enum { SLOTS_PER_THREAD = 3, LARGE_BYTES = 8 * BATCH_BYTES };

typedef struct {
    Batch batch;
    int64_t bytes;
    bool done;
} Slot;

struct Pool {
    PoolSettings settings;
    pthread_t *threads;
    int started;
    Slot *slots;
    int slot_count;
    int64_t submitted, begun, taken; /* batches so far; batch i is in slot i % slot_count */
    int64_t bytes_out;
    bool closing;
    pthread_mutex_t mutex;
    pthread_cond_t has_work, has_result;
    Failure failure;
};

static void *run_worker(void *context) {
    Pool *pool = context;
    void *worker = pool->settings.open(pool->settings.context);
    pthread_mutex_lock(&pool->mutex);
    while (!pool->closing) {
        if (pool->begun == pool->submitted) {
            pthread_cond_wait(&pool->has_work, &pool->mutex);
            continue;
        }
        Slot *slot = &pool->slots[pool->begun++ % pool->slot_count];
        pthread_mutex_unlock(&pool->mutex);
        pool->settings.work(worker, &slot->batch);
        pthread_mutex_lock(&pool->mutex);
        slot->done = true;
        pthread_cond_signal(&pool->has_result);
    }
    pthread_mutex_unlock(&pool->mutex);
    pool->settings.close(worker);
    return NULL;
}

Status pool_create(const PoolSettings *settings, Pool **result) {
    Pool *pool = *result = NEW(Pool, 1);
    pool->settings = *settings;
    pool->slot_count = SLOTS_PER_THREAD * settings->threads + 2;
    pool->slots = NEW(Slot, pool->slot_count);
    pool->threads = NEW(pthread_t, settings->threads);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->has_work, NULL);
    pthread_cond_init(&pool->has_result, NULL);
    for (; pool->started < settings->threads; pool->started++) {
        errno = pthread_create(&pool->threads[pool->started], NULL, run_worker, pool);
        if (errno)
            return fail_errno(ERROR_SYSTEM, "cannot start %d threads", settings->threads);
    }
    return OK;
}

static void release_buffers(Batch *batch) {
    Text *texts[] = {&batch->text, &batch->mask, &batch->state_before, &batch->state_after};
    for (int i = 0; i < COUNT_OF(texts); i++) {
        free(texts[i]->data);
        *texts[i] = (Text){0};
    }
    free(batch->ids.items);
    batch->ids = (Ids){0};
}

static void empty(Batch *batch) {
    for (int64_t i = 0; i < batch->document_count; i++)
        free(batch->documents[i].fault.message);
    free(batch->documents);
    batch->documents = NULL;
    batch->document_count = 0;
    names_free(&batch->unused);
    free(batch->fault.message);
    batch->fault = (Fault){0};
    if (batch->text.bytes + batch->state_after.bytes > LARGE_BYTES)
        release_buffers(batch);
    batch->row_count = 0;
    batch->text.bytes = batch->mask.bytes = batch->ids.count = batch->cuts = 0;
}

void pool_destroy(Pool *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    pool->closing = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->mutex);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->threads[i], NULL);
    for (int i = 0; i < pool->slot_count; i++) {
        empty(&pool->slots[i].batch);
        release_buffers(&pool->slots[i].batch);
    }
    pthread_cond_destroy(&pool->has_result);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->threads);
    free(pool->slots);
    free(pool);
}

Batch *pool_batch(Pool *pool) {
    return &pool->slots[pool->submitted % pool->slot_count].batch;
}

/* Takes what is done, and waits for more while there is no room for another batch, or for all. */
static Status take_results(Pool *pool, bool all) {
    while (pool->taken < pool->submitted && pool->failure.status == OK) {
        Slot *slot = &pool->slots[pool->taken % pool->slot_count];
        bool waits = all || pool->submitted - pool->taken == pool->slot_count ||
                     pool->bytes_out > MAX_ROW_BYTES + (int64_t)pool->slot_count * BATCH_BYTES;
        pthread_mutex_lock(&pool->mutex);
        while (waits && !slot->done)
            pthread_cond_wait(&pool->has_result, &pool->mutex);
        bool done = slot->done;
        slot->done = false;
        pthread_mutex_unlock(&pool->mutex);
        if (!done)
            break;
        failure_keep(&pool->failure, pool->settings.take(pool->settings.context, &slot->batch));
        empty(&slot->batch);
        pool->bytes_out -= slot->bytes;
        pool->taken++;
    }
    return failure_raise(&pool->failure);
}

Status pool_submit(Pool *pool) {
    Slot *slot = &pool->slots[pool->submitted % pool->slot_count];
    if (pool->failure.status != OK) {
        empty(&slot->batch);
        return failure_raise(&pool->failure);
    }
    slot->bytes = slot->batch.text.bytes;
    pool->bytes_out += slot->bytes;
    pthread_mutex_lock(&pool->mutex);
    pool->submitted++;
    pthread_cond_signal(&pool->has_work);
    pthread_mutex_unlock(&pool->mutex);
    return take_results(pool, false);
}

Status pool_drain(Pool *pool) {
    return take_results(pool, true);
}
