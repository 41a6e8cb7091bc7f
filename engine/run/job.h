/* What every command that computes starts with: its ranks, their control channel and a device. */
#pragma once

#include "engine/plan/planner.h"

typedef struct {
    Launch launch;
    Control *control;
    const Membership *self;
    const Backend *backend;
    DeviceSettings settings;
    Device *device;
    Path why_cpu; /* empty unless --device auto found no card */
} Job;

/* Starts the ranks or joins them, and chooses the back end. With --nproc it returns in each rank.
 * Close the job even if this fails. */
Status job_start(const Options *options, Job *job);
/* Opens this rank's device, which then fails whenever the job does. */
Status job_open_device(Job *job);
/* Every rank's outcome becomes the job's. Call it while the collectives are still open. */
Status job_conclude(Job *job, Status status);
void job_close(Job *job);

/* The memory that the poorest rank has. */
Status job_budget(Job *job, Budget *budget);
/* Ranks with different flags, models or data would hang or compute nonsense. */
Status job_check_ranks_agree(Job *job, const TrainerConfig *blueprint, uint64_t data_fingerprint);
/* Gives every rank's `options` the layout of rank 0's `plan`: hosts may differ, so one chooses. */
Status job_share_layout(Job *job, const Plan *plan, Options *options);
/* Says which device was taken and, if the CPU was not asked for, why. */
void job_log_device(Job *job);
/* Says how much is left on the fullest GPU, now that the libraries have taken theirs in `step`.
 * Every rank calls it. */
Status job_log_free_memory(Job *job, int64_t step);

/* The parts of job_start() that need no other rank. --device auto takes the CPU only where there is
 * no GPU or no driver, and refuses a driver that is too old or broken. */
Status choose_backend(const Options *options, const Backend **backend, Path *why_cpu);
DeviceSettings device_settings(const Options *options, int local_rank, int local_size,
                               bool cores_are_own);
