#include "data/prepare/meter.h"

#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "data/selection/corpus_files.h"

#define BAR "####################"
enum { BAR_WIDTH = sizeof BAR - 1 };

Meter meter_begin(const Names *files, int64_t first, int64_t tokens) {
    Meter meter = {.descriptor = -1, .first_tokens = tokens, .begun = clock_now()};
    bool terminal = isatty(STDERR_FILENO), known = true;
    meter.interval = terminal ? 0.2 : 30;
    meter.next = meter.begun + (terminal ? 0 : meter.interval);
    for (int i = 0; i < files->count && known; i++) {
        struct stat info;
        known = strcmp(files->items[i], STANDARD_INPUT) != 0 && stat(files->items[i], &info) == 0 &&
                S_ISREG(info.st_mode);
        if (i == first)
            meter.first_bytes = meter.done = meter.total;
        meter.total = known ? meter.total + info.st_size : 0;
    }
    return meter;
}

void meter_end_file(Meter *meter) {
    struct stat info;
    if (fstat(meter->descriptor, &info) == 0)
        meter->done += info.st_size;
    meter->descriptor = -1;
}

void meter_show(Meter *meter, int64_t documents, int64_t tokens) {
    double now = clock_now(), seconds = fmax(now - meter->begun, 1e-6);
    if (now < meter->next)
        return;
    meter->next = now + meter->interval;
    Path counts = path_format("%s documents, %s tokens, %s/s", figure_count((double)documents).text,
                              figure_count((double)tokens).text,
                              figure_count((double)(tokens - meter->first_tokens) / seconds).text);
    int64_t done =
        min64(meter->total, meter->done + max64(lseek(meter->descriptor, 0, SEEK_CUR), 0));
    if (done <= meter->first_bytes) {
        log_progress("%s", counts.text);
        return;
    }
    double left = seconds * (double)(meter->total - done) / (double)(done - meter->first_bytes);
    log_progress("[%-*.*s] %2d%% %s, %s left", BAR_WIDTH, (int)(BAR_WIDTH * done / meter->total),
                 BAR, (int)(100 * done / meter->total), counts.text, figure_seconds(left).text);
}
