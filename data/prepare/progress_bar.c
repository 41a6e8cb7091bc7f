#include "data/prepare/progress_bar.h"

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

ProgressBar progress_bar_begin(const Names *files, int64_t first, int64_t tokens) {
    ProgressBar bar = {.descriptor = -1, .first_tokens = tokens, .begun = clock_now()};
    bool terminal = isatty(STDERR_FILENO), known = true;
    bar.interval = terminal ? 0.2 : 30;
    bar.next = bar.begun + (terminal ? 0 : bar.interval);
    for (int i = 0; i < files->count && known; i++) {
        struct stat info;
        known = strcmp(files->items[i], STANDARD_INPUT) != 0 && stat(files->items[i], &info) == 0 &&
                S_ISREG(info.st_mode);
        if (i == first)
            bar.first_bytes = bar.done = bar.total;
        bar.total = known ? bar.total + info.st_size : 0;
    }
    return bar;
}

void progress_bar_end_file(ProgressBar *bar) {
    struct stat info;
    if (fstat(bar->descriptor, &info) == 0)
        bar->done += info.st_size;
    bar->descriptor = -1;
}

void progress_bar_show(ProgressBar *bar, int64_t documents, int64_t tokens) {
    double now = clock_now(), seconds = fmax(now - bar->begun, 1e-6);
    if (now < bar->next)
        return;
    bar->next = now + bar->interval;
    Path counts = path_format("%s documents, %s tokens, %s/s", figure_count((double)documents).text,
                              figure_count((double)tokens).text,
                              figure_count((double)(tokens - bar->first_tokens) / seconds).text);
    int64_t done = min64(bar->total, bar->done + max64(lseek(bar->descriptor, 0, SEEK_CUR), 0));
    if (done <= bar->first_bytes) {
        log_progress("%s", counts.text);
        return;
    }
    double left = seconds * (double)(bar->total - done) / (double)(done - bar->first_bytes);
    log_progress("[%-*.*s] %2d%% %s, %s left", BAR_WIDTH, (int)(BAR_WIDTH * done / bar->total), BAR,
                 (int)(100 * done / bar->total), counts.text, figure_seconds(left).text);
}
