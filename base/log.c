#include "base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/escape.h"
#include "base/numbers.h"

static atomic_bool silenced;
static atomic_bool progress_shown;

void log_set_quiet(bool quiet) {
    silenced = quiet;
}

int log_terminal_width(void) {
    const char *kind = getenv("TERM");
    struct winsize size;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || (kind && strcmp(kind, "dumb") == 0))
        return 0;
    return size.ws_col > 0 ? size.ws_col : 80;
}

/* One write a line, so that lines of several processes do not interleave. */
static void write_line(const char *prefix, const char *text, bool transient) {
    char shown[ESCAPE_GROWTH * ERROR_MESSAGE_BYTES], line[sizeof shown + 64];
    int width = transient ? log_terminal_width() : 0; /* a line that wraps cannot be erased */
    escape_text(text, shown, width > 0 ? min64(width, sizeof shown) : (int64_t)sizeof shown);
    bool erase = atomic_exchange(&progress_shown, transient);
    snprintf(line, sizeof line, "%s%s%s%s", erase ? "\r\033[K" : "", prefix, shown,
             transient ? "" : "\n");
    fputs(line, stderr);
}

static void print_formatted(const char *prefix, bool transient, const char *format,
                            va_list arguments) {
    if (silenced)
        return;
    char text[ERROR_MESSAGE_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    write_line(prefix, text, transient);
}

void log_info(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_formatted("", false, format, arguments);
    va_end(arguments);
}

void log_warning(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_formatted("warning: ", false, format, arguments);
    va_end(arguments);
}

void log_progress(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_formatted("", log_terminal_width() > 0, format, arguments);
    va_end(arguments);
}

void log_error(const char *message) {
    if (!silenced)
        write_line("tessera: error: ", message, false);
}

void log_failure(Status status) {
    if (status == ERROR_INTERRUPTED)
        log_info("%s", error_message());
    else
        log_error(error_message());
}

static Figure scaled(double value, double base, const char *const units[5]) {
    int unit = 0;
    for (; unit < 4 && value >= base; unit++)
        value /= base;
    Figure figure;
    snprintf(figure.text, sizeof figure.text, "%.*f%s", unit > 0, value, units[unit]);
    return figure;
}

Figure figure_bytes(int64_t bytes) {
    return scaled((double)bytes, 1024, (const char *[]){" bytes", " KiB", " MiB", " GiB", " TiB"});
}

Figure figure_count(double count) {
    return scaled(count, 1000, (const char *[]){"", "k", "M", "B", "T"});
}

Figure figure_flops(double rate) {
    return scaled(rate / 1e6, 1000,
                  (const char *[]){" MFLOP/s", " GFLOP/s", " TFLOP/s", " PFLOP/s", " EFLOP/s"});
}

Figure figure_seconds(double seconds) {
    long whole = seconds < 1e12 ? (long)(seconds + 0.5) : (long)1e12;
    Figure figure;
    if (whole >= 86400)
        snprintf(figure.text, sizeof figure.text, "%ldd%02ldh", whole / 86400, whole / 3600 % 24);
    else if (whole >= 3600)
        snprintf(figure.text, sizeof figure.text, "%ldh%02ldm", whole / 3600, whole / 60 % 60);
    else if (whole >= 60)
        snprintf(figure.text, sizeof figure.text, "%ldm%02lds", whole / 60, whole % 60);
    else
        snprintf(figure.text, sizeof figure.text, "%lds", whole);
    return figure;
}
