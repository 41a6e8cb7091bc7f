/* The control channel: a thread on each rank, connected to rank 0, independent of the training
 * collectives and of the launcher. It carries heartbeats, failures and tagged messages, on which
 * votes and checkpoint commits are built.
 *
 * A job fails as one. Rank 0 settles on a single cause, the verdict, and every rank ends with it:
 * waits here return it and it is put on the attached device. A rank whose main thread does not come
 * back within seconds of the verdict is ended by its control thread. A signal to any rank that is
 * still starting becomes a verdict too, ERROR_INTERRUPTED.
 *
 * Any thread may send and receive, but two threads of a rank must not share a tag.
 */
#pragma once

#include "kernels/device.h"
#include "shard/cluster/rendezvous.h"

typedef struct ControlThread Control;

/* Meets the other ranks. From here on only rank 0 logs, until a failure. */
Status control_open(const Launch *launch, double timeout, Control **control);
const Membership *control_membership(const Control *control);

/* The device to fail along with the job, and whose blocking calls get the timeout as a deadline.
 * NULL detaches it. */
void control_attach(Control *control, Device *device);
/* Called once, on the one rank that should record a failure, with its cause. */
void control_on_failure(Control *control, void (*record)(void *context, const char *cause),
                        void *context);

/* Notes what this rank is about to do, so that a stalled one can be named. All ranks call it at the
 * same points. */
void control_mark(Control *control, int64_t step, const char *operation);
/* Between those points a pipeline's ranks do different work. This notes how far one has come in an
 * order that they share. */
void control_mark_place(Control *control, int64_t place);
/* From now on a failure names a rank's stages too. The pipeline is the outermost axis. */
void control_name_stages(Control *control, int pipeline_ranks, int chunks);

/* Messages from one rank under one tag arrive in order. `from` may be ANY_RANK. The receiver frees
 * `data`, which has a NUL after its end. */
void control_send(Control *control, int to, const char *tag, const void *data, int64_t bytes);
Status control_receive(Control *control, int from, const char *tag, void **data, int64_t *bytes);
/* Forgets received messages whose tag starts with `prefix`. */
void control_discard(Control *control, const char *prefix);
/* Returns once every rank has called it with this tag, or the job has failed. */
Status control_barrier(Control *control, const char *tag);

/* Every rank calls this once, with its own outcome, while its collectives are still open. It
 * returns OK if all succeeded and otherwise the verdict, and lets one rank a host log it. */
Status control_conclude(Control *control, Status status);
void control_close(Control *control);
