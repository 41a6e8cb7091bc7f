/* tessera-arrow, which lies beside tessera where the build found Apache Arrow. */
#pragma once

#include <signal.h>

#include "base/path.h"

static inline Path arrow_program(void) {
    return path_join(path_parent(path_absolute("/proc/self/exe").text).text, "tessera-arrow");
}

static inline Status arrow_program_died(int signal) {
    return fail(signal == SIGSEGV || signal == SIGABRT ? ERROR_INPUT : ERROR_SYSTEM,
                "Arrow's library ended on signal %d; the file may be damaged", signal);
}
