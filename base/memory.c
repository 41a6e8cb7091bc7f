#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"

static _Thread_local const char *reading;

const char *memory_note_reading(const char *path) {
    const char *before = reading;
    reading = path;
    return before;
}

static bool is_limited(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

void memory_exhausted(void) {
    error_set("out of host memory%s%s%s%s", reading ? " while reading " : "",
              reading ? reading : "", is_limited(RLIMIT_AS) ? "; raise ulimit -v" : "",
              is_limited(RLIMIT_DATA) ? "; raise ulimit -d" : "");
    log_set_quiet(false);
    log_error(error_message());
    _exit(1);
}

static void *or_exit(void *pointer) {
    if (!pointer)
        memory_exhausted();
    return pointer;
}

void *memory_zeroed(int64_t count, int64_t size) {
    return or_exit(calloc((size_t)max64(count, 1), (size_t)size));
}

void *memory_resize(void *pointer, int64_t count, int64_t size) {
    return or_exit(reallocarray(pointer, (size_t)max64(count, 1), (size_t)size));
}

/* The capacity is implied: the power of two at or above the count. */
void *memory_grow(void *array, int64_t count, int64_t size) {
    bool full = (count & (count - 1)) == 0;
    return full ? memory_resize(array, 2 * count, size) : array;
}

char *memory_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = NULL;
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return or_exit(length < 0 ? NULL : text);
}
