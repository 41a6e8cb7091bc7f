/* Batches pass through worker threads and come back in the order in which they went. One thread
 * fills them and takes them back; a few for each worker exist, which bounds the memory. */
#pragma once

#include "data/corpus/batches/batch.h"

typedef struct {
    int threads;
    void *context;
    /* On a worker's thread. */
    void *(*open)(void *context);
    void (*work)(void *worker, Batch *batch);
    void (*close)(void *worker);
    /* On the caller's. After a failure no more batches are taken. */
    Status (*take)(void *context, Batch *batch);
} PoolSettings;

typedef struct Pool Pool;

/* Destroy it even if this fails. */
Status pool_create(const PoolSettings *settings, Pool **result);
void pool_destroy(Pool *pool);

/* The batch to fill, which is the same until it is submitted. */
Batch *pool_batch(Pool *pool);
/* These give the first failure of `take`, now or earlier. */
Status pool_submit(Pool *pool);
Status pool_drain(Pool *pool);
