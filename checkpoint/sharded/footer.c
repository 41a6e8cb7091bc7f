#include "checkpoint/sharded/footer.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"
#include "checkpoint/sharded/codec.h"

typedef struct {
    uint32_t magic, bytes;
} FooterHead;

Status footer_write(File *file, const FrameRecord *records, int64_t count, ShardSummary *summary) {
    int64_t bytes = count * (int64_t)sizeof *records;
    TRY(file_append(file, &(FooterHead){FOOTER_MAGIC, (uint32_t)bytes}, sizeof(FooterHead)));
    TRY(file_append(file, records, bytes));
    *summary = (ShardSummary){file->bytes, count, XXH3_64bits(records, (size_t)bytes)};
    return OK;
}

static bool frames_fill(const FrameRecord *records, int64_t count, int64_t end) {
    int64_t at = 0;
    for (int64_t i = 0; i < count; at += records[i++].bytes)
        if (records[i].offset != at || records[i].bytes < 1 || records[i].bytes > FRAME_MAX_BYTES)
            return false;
    return at == end;
}

Status footer_read(const File *file, const ShardSummary *summary, FrameRecord **records) {
    if (file->bytes != summary->bytes)
        return fail(ERROR_INPUT, "%s is damaged: it has %lld bytes where the manifest says %lld",
                    file->path, (long long)file->bytes, (long long)summary->bytes);
    int64_t bytes = summary->frames * (int64_t)sizeof **records;
    int64_t start = file->bytes - bytes - (int64_t)sizeof(FooterHead);
    FooterHead head = {0};
    if (start >= 0)
        TRY(file_read(file, start, &head, sizeof head));
    if (head.magic != FOOTER_MAGIC || head.bytes != bytes)
        return fail(ERROR_INPUT, "%s is damaged: its footer is not where the manifest says",
                    file->path);

    FrameRecord *read = NEW(FrameRecord, summary->frames);
    Status status = file_read(file, file->bytes - bytes, read, bytes);
    if (status == OK && (XXH3_64bits(read, (size_t)bytes) != summary->footer_checksum ||
                         !frames_fill(read, summary->frames, start)))
        status = fail(ERROR_INPUT, "%s is damaged: its footer fails its checksum", file->path);
    if (status == OK)
        *records = read;
    else
        free(read);
    return status;
}
