#include "checkpoint/base_model.h"

#include <omp.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"
#include "models/config/config_json.h"
#include "shard/cluster/agreement.h"

#define TAG "the base model's checksum"

/* Part of the format. */
enum { CHECKSUM_CHUNK = 1 << 20 };

typedef struct {
    int tensor;
    int64_t first;
} Chunk;

/* What is summed. */
typedef struct {
    const TensorTable *table;
    StateSource read;
    void *context;
} Weights;

static Status chunk_checksum(const Weights *weights, Chunk chunk, int thread, float *values,
                             uint64_t *checksum) {
    const Tensor *tensor = &weights->table->tensors[chunk.tensor];
    int64_t count = min64(CHECKSUM_CHUNK, tensor_elements(tensor) - chunk.first);
    TRY(weights->read(weights->context, thread, chunk.tensor, MASTER_SLOT,
                      &(Region){tensor_box(tensor), chunk.first, count}, values));
    uint64_t seed = XXH3_64bits(tensor->name, strlen(tensor->name)) + (uint64_t)chunk.first;
    *checksum = XXH3_64bits_withSeed(values, (size_t)count * sizeof *values, seed);
    return OK;
}

/* A sum over chunks, so that any number of ranks and threads get the same. */
static Status own_share(const Weights *weights, int threads, int rank, int ranks, uint64_t *share) {
    Chunk *chunks = NULL;
    int64_t count = 0;
    for (int i = 0; i < weights->table->count; i++)
        for (int64_t first = 0; first < tensor_elements(&weights->table->tensors[i]);
             first += CHECKSUM_CHUNK)
            APPEND(chunks, count) = (Chunk){i, first};
    Failure *failures = NEW(Failure, threads);
    float *values = NEW(float, threads *(int64_t)CHECKSUM_CHUNK);
    uint64_t sum = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(+ : sum)
    for (int64_t i = count * rank / ranks; i < count * (rank + 1) / ranks; i++) {
        int thread = omp_get_thread_num();
        uint64_t checksum = 0;
        if (failures[thread].status == OK)
            failure_keep(&failures[thread],
                         chunk_checksum(weights, chunks[i], thread,
                                        values + thread * (int64_t)CHECKSUM_CHUNK, &checksum));
        sum += checksum;
    }
    Status status = OK;
    for (int thread = 0; thread < threads && status == OK; thread++)
        status = failure_raise(&failures[thread]);
    free(values);
    free(failures);
    free(chunks);
    *share = sum;
    return status;
}

Status weights_checksum(const TensorTable *table, StateSource read, void *context, Readers readers,
                        uint64_t *checksum) {
    const Weights weights = {table, read, context};
    if (!readers.control)
        return own_share(&weights, readers.threads, 0, 1, checksum);
    const Membership *self = control_membership(readers.control);
    uint64_t share;
    TRY(own_share(&weights, readers.threads, self->rank, self->size, &share));
    uint64_t *shares = NEW(uint64_t, self->size);
    Status status = agree_gather(readers.control, TAG, &share, sizeof share, shares);
    *checksum = 0;
    for (int rank = 0; rank < self->size; rank++)
        *checksum += shares[rank];
    free(shares);
    TRY(status);
    return agree_broadcast(readers.control, TAG, checksum, sizeof *checksum);
}

static Status read_whole(void *model, int thread, int tensor, const char *slot,
                         const Region *region, float *values) {
    (void)slot;
    return whole_model_read(model, thread, tensor, region, values);
}

static Status checksum_of(WholeModel *model, Readers readers, uint64_t *checksum) {
    return weights_checksum(&model->table, read_whole, model, readers, checksum);
}

void base_model_place(json_t *record, const WholeModel *model) {
    if (model->kind == SOURCE_FRESH) {
        json_object_set_new(record, "seed", json_hex(model->seed));
        return;
    }
    json_object_set_new(record, "path", json_bytes(path_absolute(model->where.text).text));
    if (model->where.text[0] != '/')
        json_object_set_new(record, "relative_path", json_bytes(model->where.text));
    if (model->hub_name[0])
        json_object_set_new(record, "hub_name", json_bytes(model->hub_name));
}

Status base_model_record(WholeModel *model, Readers readers, json_t **record) {
    uint64_t checksum;
    TRY(checksum_of(model, readers, &checksum));
    *record = json_pack("{s:o, s:o}", "checksum", json_hex(checksum), "model",
                        model_config_to_json(&model->config));
    base_model_place(*record, model);
    return OK;
}

const char *base_model_path(const json_t *record) {
    return json_bytes_value(json_object_get(record, "path"));
}

const char *base_model_name(const json_t *record) {
    const char *hub_name = json_bytes_value(json_object_get(record, "hub_name"));
    return hub_name ? hub_name : base_model_path(record);
}

/* The run and its base may have moved together, or the cache may be another. */
static Status find_recorded(const json_t *record, const char *owner, Path *folder) {
    const char *path = base_model_path(record), *name = base_model_name(record);
    const char *places[] = {path, json_bytes_value(json_object_get(record, "relative_path")), name};
    for (int i = 0; i < COUNT_OF(places); i++)
        if (places[i] && whole_model_locate(places[i], folder) == OK &&
            path_is_folder(folder->text))
            return OK;
    return fail(
        ERROR_INPUT,
        "%s holds only what was trained, and its base model, %s, is gone. %s it, or give its "
        "new place: as --model to resume, or as the model with --adapter %s",
        owner, name, name == path ? "Restore" : "Download", shell_quoted(owner).text);
}

static Status open_and_compare(const json_t *record, const char *folder, Readers readers,
                               WholeModel *model) {
    uint64_t wanted, found;
    TRY(json_need_hex(record, "checksum", &wanted));
    TRY(whole_model_open_as(folder, json_object_get(record, "model"), model));
    if (!folder)
        TRY(json_need_hex(record, "seed", &model->seed));
    TRY(whole_model_open_weights(model, readers.threads));
    TRY(checksum_of(model, readers, &found));
    return found == wanted
               ? OK
               : fail(ERROR_INPUT,
                      "its weights have changed: their checksum is %016llx, not %016llx",
                      (unsigned long long)found, (unsigned long long)wanted);
}

Status base_model_open(const json_t *record, const char *folder, const char *owner, Readers readers,
                       WholeModel *model) {
    Path where = path_format("%s", folder);
    const char *path = base_model_path(record);
    if (!where.text[0] && path)
        TRY(find_recorded(record, owner, &where));
    Status status = open_and_compare(record, where.text[0] ? where.text : NULL, readers, model);
    if (status != ERROR_INPUT)
        return status;
    bool moved = path && !path_is_same(path, where.text);
    return error_context(status, "%s is not the base model that %s was trained on%s%s",
                         where.text[0] ? where.text : "the fresh model", owner,
                         moved ? ", which was at " : "", moved ? path : "");
}
