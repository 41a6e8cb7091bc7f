/* This machine's own row of the hardware table, for a job on the CPU.
 *
 * Threads stand in for the ranks of a host. Each has a device of its own, and they time the probes
 * at once, since ranks share caches, memory and sometimes cores. It takes about half a second and
 * some tens of MiB, and the figures differ from call to call, so no choice may depend on them.
 */
#pragma once

#include "engine/plan/time/hardware.h"
#include "engine/train/config.h"

/* The strategy must be decided. If it fails, `hardware` is the nominal row. */
Status cpu_rates_measure(const TrainerConfig *config, int node_ranks, Hardware *hardware);
