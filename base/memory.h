/* Heap memory for bookkeeping. Sizes that come from a file are bounded before they get here, and a
 * run's buffers come from an Arena, so exhaustion is not an error to handle: it ends the process
 * with a message and status 1. Release with free(). */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Names the file that this thread reads, for that message. Gives what was named before, or NULL:
 * put that back while `path` still lasts. */
const char *memory_note_reading(const char *path);
/* The ending itself, for a library's allocation. */
void memory_exhausted(void) __attribute__((noreturn));

void *memory_zeroed(int64_t count, int64_t size) __attribute__((returns_nonnull));
void *memory_resize(void *pointer, int64_t count, int64_t size) __attribute__((returns_nonnull));
char *memory_format(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));

#define NEW(type, count) ((type *)memory_zeroed((count), sizeof(type)))

/* Adds an element to `array`, which has `count` and is grown by this macro alone, and yields it. */
#define APPEND(array, count)                                                                       \
    (*((array) = memory_grow((array), (count), sizeof(__typeof__(*(array)))), &(array)[(count)++]))
void *memory_grow(void *array, int64_t count, int64_t size) __attribute__((returns_nonnull));
