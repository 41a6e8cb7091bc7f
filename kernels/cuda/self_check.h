/* Backend.self_check: the libraries against the plain kernels, on the GPU that the run has. */
#pragma once

#include "kernels/device.h"

Status cuda_self_check(Device *device);
