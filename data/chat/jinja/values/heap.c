#include "data/chat/jinja/values/heap.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

enum { BLOCK_BYTES = 32 << 10, ALIGNMENT = 8 };

struct HeapBlock {
    HeapBlock *older;
    char data[];
};

void heap_free(Heap *heap) {
    for (HeapBlock *block = heap->blocks, *older; block; block = older) {
        older = block->older;
        free(block);
    }
    *heap = (Heap){0};
}

bool heap_affords(Heap *heap, int64_t count, int64_t size) {
    int64_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > heap->bytes_left)
        return heap_stop(heap, "it takes more memory than a template may");
    return !heap->trouble;
}

static char *add_block(Heap *heap, int64_t bytes) {
    HeapBlock *block = memory_resize(NULL, (int64_t)sizeof *block + bytes, 1);
    block->older = heap->blocks;
    heap->blocks = block;
    heap_affords(heap, bytes, 1);
    heap->bytes_left -= bytes;
    return block->data;
}

/* AddressSanitizer sees an overrun only where each piece is a block of its own. */
static bool needs_own_block(int64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    return bytes >= 0;
#else
    return bytes > BLOCK_BYTES / 4;
#endif
}

void *heap_take(Heap *heap, int64_t bytes) {
    if (needs_own_block(bytes))
        return add_block(heap, bytes);
    bytes = round_up(bytes, ALIGNMENT);
    if (!heap->next || bytes > heap->room) {
        heap->next = add_block(heap, BLOCK_BYTES);
        heap->room = BLOCK_BYTES;
    }
    heap->next += bytes;
    heap->room -= bytes;
    return heap->next - bytes;
}

char *heap_copy(Heap *heap, const char *text, int64_t bytes) {
    char *copy = heap_take(heap, bytes + 1);
    memcpy(copy, text, (size_t)bytes);
    copy[bytes] = '\0';
    return copy;
}
