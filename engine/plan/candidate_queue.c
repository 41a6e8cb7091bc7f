#include "engine/plan/candidate_queue.h"

#include <stdlib.h>

#include "base/memory.h"

static bool precedes(const Candidate *one, const Candidate *other) {
    int order = ranking_compare(one->merit, other->merit);
    if (order != 0)
        return order < 0;
    if (one->mesh != other->mesh)
        return one->mesh < other->mesh;
    if (one->strategy.micro_batch != other->strategy.micro_batch)
        return one->strategy.micro_batch > other->strategy.micro_batch;
    return one->strategy.recompute < other->strategy.recompute;
}

void candidate_queue_add(CandidateQueue *queue, Candidate candidate) {
    if (queue->count == queue->capacity) {
        queue->capacity = 2 * queue->capacity + 1;
        queue->heap = memory_resize(queue->heap, queue->capacity, sizeof candidate);
    }
    int64_t at = queue->count++;
    for (; at > 0 && precedes(&candidate, &queue->heap[(at - 1) / 2]); at = (at - 1) / 2)
        queue->heap[at] = queue->heap[(at - 1) / 2];
    queue->heap[at] = candidate;
}

bool candidate_queue_take(CandidateQueue *queue, Candidate *first) {
    if (queue->count == 0)
        return false;
    Candidate *heap = queue->heap;
    *first = heap[0];
    Candidate last = heap[--queue->count];
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < queue->count; at = child) {
        child += child + 1 < queue->count && precedes(&heap[child + 1], &heap[child]);
        if (!precedes(&heap[child], &last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return true;
}

void candidate_queue_free(CandidateQueue *queue) {
    free(queue->heap);
    *queue = (CandidateQueue){0};
}
