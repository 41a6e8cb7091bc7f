#include "data/corpus/json/json_repair.h"

#include <string.h>

#include "base/numbers.h"

/* U+FDD0, which Unicode keeps for a program's own use. */
#define HALF_PAIR "\xEF\xB7\x90"
#define HALF_PAIR_DIGITS "FDD0"

enum { MAX_DIGITS = 18, ESCAPE_BYTES = 6 };

static int64_t run_of(const char *at, const char *end, const char *allowed) {
    const char *start = at;
    while (at < end && *at && strchr(allowed, *at))
        at++;
    return at - start;
}

bool json_repair_numbers(char *at, const char *end) {
    bool quoted = false, changed = false;
    for (int64_t bytes; at < end; at += max64(bytes, 1)) {
        quoted ^= *at == '"';
        bytes = quoted ? (*at == '\\') * 2 : run_of(at, end, "0123456789.eE+NaInfity");
        if (!quoted && ((bytes == 3 && memcmp(at, "NaN", 3) == 0) ||
                        (bytes == 8 && memcmp(at, "Infinity", 8) == 0) ||
                        (bytes > MAX_DIGITS && run_of(at, end, "0123456789") == bytes))) {
            memset(at, ' ', (size_t)bytes);
            at[0] = '0', at[1] = '.', at[2] = '5';
            changed = true;
        }
    }
    return changed;
}

/* Whether \uD800 to \uDBFF is there or, with `second`, \uDC00 to \uDFFF. */
static bool is_surrogate(const char *at, const char *end, bool second) {
    return end - at >= ESCAPE_BYTES && at[0] == '\\' && at[1] == 'u' && (at[2] | ' ') == 'd' &&
           run_of(at + 3, at + 4, second ? "cdefCDEF" : "89abAB") == 1;
}

bool json_repair_half_pairs(char *at, const char *end) {
    bool changed = false;
    for (; at < end && (at = memchr(at, '\\', (size_t)(end - at))); at += 2) {
        if (is_surrogate(at, end, false) && is_surrogate(at + ESCAPE_BYTES, end, true)) {
            at += ESCAPE_BYTES;
        } else if (is_surrogate(at, end, false) || is_surrogate(at, end, true)) {
            memcpy(at + 2, HALF_PAIR_DIGITS, ESCAPE_BYTES - 2);
            changed = true;
        }
    }
    return changed;
}

bool json_repair_had_half_pair(const char *text, int64_t bytes) {
    return memmem(text, (size_t)bytes, HALF_PAIR, strlen(HALF_PAIR));
}
