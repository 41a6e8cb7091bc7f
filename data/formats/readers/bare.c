/* Tokens and nothing else, as nanoGPT and OLMo write them. Nothing in the file gives their width.
 */
#include "base/numbers.h"
#include "data/formats/readers/flat.h"

enum { SAMPLED = 1024, CONCLUSIVE = 16 };

/* Small 32-bit ids read as 16-bit ones are all within the vocabulary, with a zero after each. */
static Status check_not_wider(TokenFile *file) {
    int64_t ids[SAMPLED], count = min64(SAMPLED, file->count), low = 0, high = 0;
    TRY(flat_read(file, 0, count, ids));
    for (int64_t i = 0; i + 1 < count; i += 2) {
        low += ids[i] != 0;
        high += ids[i + 1] != 0;
    }
    if (low >= CONCLUSIVE && high == 0)
        return fail(ERROR_INPUT, "as 16-bit tokens, every second one is 0; give --token-type "
                                 "uint32, or uint16 if that is right");
    return OK;
}

static Status open_bare(TokenFile *file) {
    const TokenHints *hints = &file->hints;
    file->type.width = hints->width ? hints->width : hints->narrow ? 2 : 4;
    TRY(flat_measure(file, -1));
    return !hints->width && file->type.width == 2 ? check_not_wider(file) : OK;
}

const TokenFormat bare_format = {.name = "bare tokens", .open = open_bare, .read = flat_read};
