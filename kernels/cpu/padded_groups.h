/* A grouped matmul as dense matmuls of a few shapes, for oneDNN.
 *
 * oneDNN compiles a kernel for each shape, and a group's rows change with every call. So a group
 * goes in blocks of a fixed height, and the last is copied out and padded with zeros to one of
 * eight heights. */
#pragma once

#include "kernels/device.h"

#define PADDED_GROUPS_BYTES (16 * MIB)

/* Whether it can take the operation, and the groups that have rows have `fewest_rows` on average.
 */
bool padded_groups_suit(const GroupedMatmul *op, int64_t fewest_rows);
/* Through the device's own operations, none of which may use the PADDED_GROUPS_BYTES of `room`. */
void padded_groups_multiply(Device *device, const GroupedMatmul *op, void *room);
