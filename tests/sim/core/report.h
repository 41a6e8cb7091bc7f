/* How the simulator speaks up.
 *
 * What a real GPU would report is returned as the same error, with the reason on standard error.
 * What it would leave undefined (a race, a stray pointer, a hang) ends the process.
 */
#pragma once

#include <stddef.h>

enum { SIM_EXIT_STATUS = 70 };

void sim_note(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void sim_fatal(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Says why a call is refused and yields `error`. */
#define sim_refuse(error, ...) (sim_note(__VA_ARGS__), (error))

/* Adds `line` to a file in one write, so that ranks may share the file. */
void sim_append(const char *path, const char *line);

/* Zeroed memory; there is no carrying on without it. */
void *sim_allocate(size_t bytes) __attribute__((returns_nonnull));
void *sim_reallocate(void *pointer, size_t bytes) __attribute__((returns_nonnull));
