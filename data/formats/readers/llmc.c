/* llm.c's .bin: 256 int32 (a magic number, a version, the count of tokens, zeros), then the tokens.
 */
#include <string.h>

#include "data/formats/readers/flat.h"

enum { MAGIC_16 = 20240520, MAGIC_32 = 20240801, MAGIC_QUESTIONS = 20240522, HEADER_BYTES = 1024 };

static bool recognises(const char *path, const unsigned char *start) {
    (void)path;
    int32_t magic;
    memcpy(&magic, start, sizeof magic);
    return magic == MAGIC_16 || magic == MAGIC_32 || magic == MAGIC_QUESTIONS;
}

static Status open_llmc(TokenFile *file) {
    uint32_t header[3];
    TRY(file_read(&file->file, 0, header, sizeof header));
    if (header[0] == MAGIC_QUESTIONS)
        return fail(ERROR_INPUT, "it is one of llm.c's multiple-choice files, not of tokens");
    if (header[1] != (header[0] == MAGIC_16 ? 1 : 7))
        return fail(ERROR_INPUT, "version %u of llm.c's format is not supported", header[1]);
    file->start = HEADER_BYTES;
    file->type.width = header[0] == MAGIC_16 ? 2 : 4;
    return flat_measure(file, header[2]);
}

const TokenFormat llmc_format = {.name = "llm.c",
                                 .suffixes = {".bin"},
                                 .recognises = recognises,
                                 .open = open_llmc,
                                 .read = flat_read};
