/* Faults planted on request, for the tests that prove that the simulator, the start-up self-check
 * and the error paths can fail. A fault says so on standard error when it first strikes. */
#pragma once

#include <stdbool.h>

/* Counts a call of `function`. Returns the error code that it must fail with, or 0; or hangs. */
int sim_fault_failure(const char *function, int usual_code);

/* Counts a call of `function` and says whether its result must be spoilt, by sim_fault_spoil(). */
bool sim_fault_corrupts(const char *function);
double sim_fault_spoil(double value);

/* Counts a call of an allocating `function` and says whether it must hand out pinned memory. */
bool sim_fault_gives_host_pointer(const char *function);

/* Whether a matmul's transpose flag for operand "a" or "b" must be inverted. */
bool sim_fault_transposes(const char *operand);

/* List a site and say whether it is the one to drop. A wait is known by its chain of return
 * addresses from `caller` outwards, and a barrier by its place in the source. */
bool sim_fault_drops_wait(const char *kind, const void *caller);
bool sim_fault_drops_barrier(const char *kind, const char *file, int line);
