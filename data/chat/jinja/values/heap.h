/* The memory of one rendering, which is freed all at once, and the limits that it runs under.
 *
 * Passing a limit is sticky. From then on lists and strings no longer grow, and comparisons give
 * false, so values need no checks of their own; heap_check() must pass before a result is trusted.
 */
#pragma once

#include "base/memory.h"

/* Of expressions, blocks, macro calls and values together. */
enum { HEAP_MAX_DEPTH = 1000 };
/* Reading this much text counts as one step. */
enum { BYTES_PER_STEP = 16 };

typedef struct HeapBlock HeapBlock;

typedef struct {
    HeapBlock *blocks;
    char *next;
    int64_t room; /* after `next` */
    int64_t bytes_left, steps_left;
    int depth;
    const char *trouble; /* why the rendering must stop, or NULL */
} Heap;

static inline Heap heap_with_limits(int64_t bytes, int64_t steps) {
    return (Heap){.bytes_left = bytes, .steps_left = steps};
}

void heap_free(Heap *heap);

/* Uninitialised. It counts against the limit but never fails, so ask heap_affords() first for a
 * size that a template chooses. */
void *heap_take(Heap *heap, int64_t bytes) __attribute__((returns_nonnull));
#define HEAP_NEW(heap, type, count) ((type *)heap_take((heap), (count) * (int64_t)sizeof(type)))
/* With a NUL after it. */
char *heap_copy(Heap *heap, const char *text, int64_t bytes);

/* Keeps the first reason, and gives false. */
static inline bool heap_stop(Heap *heap, const char *trouble) {
    heap->trouble = heap->trouble ? heap->trouble : trouble;
    return false;
}

/* These three say whether the work may go on. */
bool heap_affords(Heap *heap, int64_t count, int64_t size);

static inline bool heap_spend(Heap *heap, int64_t steps) {
    heap->steps_left -= steps;
    return heap->steps_left < 0 ? heap_stop(heap, "it takes more steps than a template may")
                                : !heap->trouble;
}

/* Spends a step too. Call heap_leave() if it gives true. */
static inline bool heap_enter(Heap *heap) {
    if (heap->depth >= HEAP_MAX_DEPTH)
        return heap_stop(heap, "it nests more deeply than a template may");
    if (!heap_spend(heap, 1))
        return false;
    heap->depth++;
    return true;
}

static inline void heap_leave(Heap *heap) {
    heap->depth--;
}

static inline Status heap_failure(const Heap *heap) {
    return fail(ERROR_INPUT, "%s", heap->trouble);
}

static inline Status heap_check(const Heap *heap) {
    return heap->trouble ? heap_failure(heap) : OK;
}
