/* The way in and out of every function of the doubles.
 *
 * The pretend GPU has no thread of its own: its work runs inside these calls, under one lock, and
 * device memory is closed to the host again when a call returns.
 */
#pragma once

#include <cuda_runtime_api.h>

#include "tests/sim/core/faults.h"
#include "tests/sim/core/report.h"

/* The GPU that cudaSetDevice() chose. A process has one GPU's memory, whichever that is. */
extern int sim_device;

/* Once set, no more work runs and every call that needs the context returns it. */
extern cudaError_t sim_sticky_error;

int sim_enter(void);
void sim_leave(int *entered);

/* Holds the lock, which nests, until the enclosing block ends. */
#define SIM_ENTER() __attribute__((cleanup(sim_leave), unused)) int entered = sim_enter()

/* Opens a library function, and returns from it if a failure is planted there. */
#define SIM_LIBRARY_CALL(usual_code)                                                               \
    SIM_ENTER();                                                                                   \
    int planted_code = sim_fault_failure(__func__, usual_code);                                    \
    if (planted_code)                                                                              \
    return planted_code
