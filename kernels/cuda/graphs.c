#include "kernels/cuda/graphs.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "kernels/cuda/common/kernels.h"
#include "kernels/cuda/status.h"

/* Sizes of text are in 64-bit words. An operation takes about 18, so a passage has up to about 450
 * and all passages 29,000. */
enum { PASSAGE_WORDS = 1 << 13, KEPT_WORDS = 1 << 19, PLACES = 1 << 14, MAX_PASSAGES = PLACES / 2 };

/* The driver tells a graph's size only by taking it, so this much is left for the last one.
 * One that takes more is given back. */
#define RESERVE_BYTES (GRAPH_DEVICE_BYTES / 4)

/* A passage's text is a row of these. */
typedef struct {
    Queue queue;
    const Variables *variables; /* on the device */
    int64_t words;              /* of the whole entry */
    uint64_t op[];
} Entry;

typedef struct {
    const uint64_t *text; /* NULL in a free place */
    int64_t words;
    uint64_t hash;
    cudaGraphExec_t graph;
} Passage;

struct Graphs {
    Device *device;
    cudaStream_t stream;
    Variables *variables; /* [MAX_VARIABLES] on the device; each passage overwrites the last's */
    bool capturing, warned;

    struct {
        uint64_t *text; /* [PASSAGE_WORDS] */
        int64_t words;
        int operations, variable_count;
        VariableTable variables;
    } held;

    Passage passages[PLACES]; /* a hash table */
    uint64_t *texts;          /* [KEPT_WORDS] */
    int64_t passage_count, kept_words, device_bytes;
};

Status graphs_create(Device *device, cudaStream_t stream, Variables *variables, Graphs **made) {
    if (!CLEARS_PADDING)
        return fail(ERROR_INPUT, "--cuda-graphs needs a build by a compiler that has "
                                 "__builtin_clear_padding, such as GCC 11 or later");
    Graphs *graphs = *made = NEW(Graphs, 1);
    graphs->device = device;
    graphs->stream = stream;
    graphs->held.text = NEW(uint64_t, PASSAGE_WORDS);
    graphs->texts = NEW(uint64_t, KEPT_WORDS);
    graphs->variables = variables;
    return OK;
}

void graphs_add(Graphs *graphs, const Operation *operation) {
    int64_t words = divide_up((int64_t)sizeof(Entry) + operation->bytes, 8);
    if (graphs->held.words + words > PASSAGE_WORDS || graphs->held.variable_count == MAX_VARIABLES)
        graphs_flush(graphs);
    Entry *entry = memset(graphs->held.text + graphs->held.words, 0, (size_t)words * 8);
    entry->queue = operation->queue;
    entry->words = words;
    memcpy(entry->op, operation->op, (size_t)operation->bytes);
    if (operation->variables) {
        entry->variables = graphs->variables + graphs->held.variable_count;
        graphs->held.variables.of[graphs->held.variable_count++] = *operation->variables;
    }
    graphs->held.words += words;
    graphs->held.operations++;
}

static void queue_one_by_one(Graphs *graphs) {
    for (int64_t at = 0; at < graphs->held.words && device_begin_call(graphs->device);) {
        const Entry *entry = (const Entry *)(graphs->held.text + at);
        device_end_call(graphs->device, entry->queue(graphs->device, entry->op, entry->variables));
        at += entry->words;
    }
}

/* The held passage's place in the table, which is free if it is new. */
static Passage *find(Graphs *graphs) {
    const uint64_t *text = graphs->held.text;
    const int64_t words = graphs->held.words;
    uint64_t hash = 0;
    for (int64_t i = 0; i < words; i++)
        hash = random_bits(hash, text[i]);
    for (uint64_t place = hash;; place++) {
        Passage *passage = &graphs->passages[place % PLACES];
        if (!passage->text)
            *passage = (Passage){.words = words, .hash = hash};
        if (passage->hash == hash && passage->words == words &&
            (!passage->text || memcmp(passage->text, text, (size_t)words * 8) == 0))
            return passage;
    }
}

static void warn_of_no_room(Graphs *graphs) {
    if (!graphs->warned)
        log_warning("--cuda-graphs: the memory allowed for graphs is spent, so the rest of the "
                    "work is launched kernel by kernel");
    graphs->warned = true;
}

static void remember(Graphs *graphs, Passage *passage) {
    if (graphs->passage_count == MAX_PASSAGES || graphs->kept_words + passage->words > KEPT_WORDS) {
        warn_of_no_room(graphs);
        return;
    }
    passage->text =
        memcpy(graphs->texts + graphs->kept_words, graphs->held.text, (size_t)passage->words * 8);
    graphs->kept_words += passage->words;
    graphs->passage_count++;
}

static Status free_bytes(int64_t *bytes) {
    size_t available = 0, total;
    Status status = cuda_status(cudaMemGetInfo(&available, &total), "cudaMemGetInfo");
    *bytes = (int64_t)available;
    return status;
}

static Status instantiate(Graphs *graphs, cudaGraph_t captured, cudaGraphExec_t *graph) {
    int64_t before, after;
    TRY(free_bytes(&before));
    TRY(cuda_status(cudaGraphInstantiate(graph, captured, 0), "cudaGraphInstantiate"));
    TRY(cuda_status(cudaGraphUpload(*graph, graphs->stream), "cudaGraphUpload"));
    TRY(free_bytes(&after));
    graphs->device_bytes += max64(before - after, 0);
    if (graphs->device_bytes > GRAPH_DEVICE_BYTES) {
        (void)cudaGraphExecDestroy(*graph);
        *graph = NULL;
    }
    return OK;
}

/* The thread-local mode leaves NCCL's threads and the saver's free to call the runtime meanwhile.
 */
static Status capture(Graphs *graphs, cudaGraphExec_t *graph) {
    TRY(cuda_status(cudaStreamBeginCapture(graphs->stream, cudaStreamCaptureModeThreadLocal),
                    "cudaStreamBeginCapture"));
    graphs->capturing = true;
    Status status = OK;
    for (int64_t at = 0; at < graphs->held.words && status == OK;) {
        const Entry *entry = (const Entry *)(graphs->held.text + at);
        status = entry->queue(graphs->device, entry->op, entry->variables);
        at += entry->words;
    }
    graphs->capturing = false;
    cudaGraph_t captured = NULL;
    cudaError_t ending = cudaStreamEndCapture(graphs->stream, &captured);
    if (status == OK)
        status = cuda_status(ending, "cudaStreamEndCapture");
    if (status == OK)
        status = instantiate(graphs, captured, graph);
    if (captured)
        (void)cudaGraphDestroy(captured);
    return status;
}

/* NULL if the held passage is to be queued one operation at a time. */
static cudaGraphExec_t graph_of_held(Graphs *graphs) {
    Passage *passage = find(graphs);
    if (passage->graph)
        return passage->graph;
    if (!passage->text)
        remember(graphs, passage);
    else if (graphs->device_bytes > GRAPH_DEVICE_BYTES - RESERVE_BYTES)
        warn_of_no_room(graphs);
    else if (device_begin_call(graphs->device))
        device_end_call(graphs->device,
                        error_context(capture(graphs, &passage->graph),
                                      "making a graph, which leaving out --cuda-graphs avoids"));
    return passage->graph;
}

/* A passage of under `fewest` operations never becomes a graph. */
static void flush(Graphs *graphs, int fewest) {
    if (!graphs || graphs->held.operations == 0)
        return;
    Device *device = graphs->device;
    if (graphs->held.variable_count > 0 && device_begin_call(device)) {
        launch_set_variables(graphs->stream, &graphs->held.variables, graphs->held.variable_count,
                             graphs->variables);
        device_end_call(device, cuda_status(cudaGetLastError(), "launching set_variables"));
    }
    cudaGraphExec_t graph = graphs->held.operations < fewest ? NULL : graph_of_held(graphs);
    if (!graph)
        queue_one_by_one(graphs);
    else if (device_begin_call(device))
        device_end_call(device,
                        cuda_status(cudaGraphLaunch(graph, graphs->stream), "cudaGraphLaunch"));
    graphs->held.words = graphs->held.operations = graphs->held.variable_count = 0;
}

void graphs_flush(Graphs *graphs) {
    flush(graphs, 2);
}

void graphs_interrupt(Graphs *graphs) {
    flush(graphs, 5);
}

bool graphs_capturing(const Graphs *graphs) {
    return graphs && graphs->capturing;
}

void graphs_forget(Graphs *graphs) {
    if (!graphs || graphs->passage_count == 0)
        return;
    for (Passage *passage = graphs->passages; passage < graphs->passages + PLACES; passage++) {
        if (passage->graph)
            (void)cudaGraphExecDestroy(passage->graph);
        *passage = (Passage){0};
    }
    graphs->passage_count = graphs->kept_words = graphs->device_bytes = 0;
}

void graphs_destroy(Graphs *graphs) {
    if (!graphs)
        return;
    graphs_forget(graphs);
    free(graphs->held.text);
    free(graphs->texts);
    free(graphs);
}
