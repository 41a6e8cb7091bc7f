#include "base/sort.h"

#include <string.h>

enum { MAX_DIGIT_BITS = 9 };

/* `from` is NULL for 0, 1, 2 and so on. */
static void sort_digit(const int32_t *keys, int32_t count, int shift, int bits, const int32_t *from,
                       int32_t *to) {
    int32_t starts[(1 << MAX_DIGIT_BITS) + 1], mask = (1 << bits) - 1;
    memset(starts, 0, (size_t)(mask + 2) * sizeof *starts);
    for (int32_t i = 0; i < count; i++)
        starts[(keys[i] >> shift & mask) + 1]++;
    for (int32_t digit = 0; digit < mask; digit++)
        starts[digit + 1] += starts[digit];
    for (int32_t i = 0; i < count; i++) {
        int32_t place = from ? from[i] : i;
        to[starts[keys[place] >> shift & mask]++] = place;
    }
}

void sort_places(const int32_t *keys, int32_t count, int32_t *order, int32_t *scratch) {
    uint32_t used = 1;
    for (int32_t i = 0; i < count; i++)
        used |= (uint32_t)keys[i];
    /* The digits share the bits evenly: in one of few values, each count waits for the last. */
    int width = 32 - __builtin_clz(used), passes = (width + MAX_DIGIT_BITS - 1) / MAX_DIGIT_BITS;
    int bits = (width + passes - 1) / passes;
    const int32_t *from = NULL;
    for (int pass = 0; pass < passes; pass++) {
        int32_t *to = (passes - pass) % 2 ? order : scratch;
        sort_digit(keys, count, pass * bits, bits, from, to);
        from = to;
    }
}

int64_t last_not_above(const int64_t *values, int64_t count, int64_t wanted) {
    int64_t low = 0, high = count - 1;
    while (low < high) {
        int64_t middle = high - (high - low) / 2;
        if (values[middle] <= wanted)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}
