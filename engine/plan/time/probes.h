/* Times the probes of probe_sizes.h on a device. */
#pragma once

#include "engine/plan/time/probe_sizes.h"

/* Runs them all in rounds, for about `budget` seconds, and gives each one's median. All ranks of
 * `peers`, which is on STREAM_COMPUTE or NULL, do so together. Operations must end before they
 * return, as the CPU's do. */
Status probes_time(Device *device, Collective *peers, const ProbeSizes *sizes, double budget,
                   double seconds[PROBE_COUNT]);
