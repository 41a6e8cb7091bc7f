#include "engine/plan/time/hardware.h"

#include <fnmatch.h>
#include <string.h>

#include "base/numbers.h"

#define TERA 1e12
#define GIGA 1e9
#define MICRO 1e-6

/* Latencies are those of NCCL's own model of a ring. */
#define NVLINK(gigabytes)                                                                          \
    { (gigabytes) * GIGA, 3.4 * MICRO }
#define PCIE(gigabytes)                                                                            \
    { (gigabytes) * GIGA, 5.7 * MICRO }
#define NETWORK(gigabytes)                                                                         \
    { (gigabytes) * GIGA, 14 * MICRO }

/* A row without a name has only its peak. The first pattern that matches counts. */
static const Hardware table[] = {
    {.devices = "*MIG*"},
    {.name = "h100",
     .devices = "NVIDIA H100 80GB HBM3",
     .device_bytes = 79 * GIB,
     .host_bytes = 2048 * GIB,
     .host_ranks = 8,
     .peak_flops = 989 * TERA,
     .matmul_flops = 700 * TERA,
     .matmul_f32_flops = 50 * TERA,
     .attention_flops = 620 * TERA,
     .memory_bandwidth = 2.8 * TERA,
     .operation_seconds = 4 * MICRO,
     .link = NVLINK(362),
     .network = NETWORK(45),
     .pcie_bandwidth = 55 * GIGA},
    {.name = "h200",
     .devices = "NVIDIA H200",
     .device_bytes = 139 * GIB,
     .host_bytes = 2048 * GIB,
     .host_ranks = 8,
     .peak_flops = 989 * TERA,
     .matmul_flops = 700 * TERA,
     .matmul_f32_flops = 50 * TERA,
     .attention_flops = 620 * TERA,
     .memory_bandwidth = 4.0 * TERA,
     .operation_seconds = 4 * MICRO,
     .link = NVLINK(362),
     .network = NETWORK(45),
     .pcie_bandwidth = 55 * GIGA},
    {.name = "a100",
     .devices = "NVIDIA A100[- ]*",
     .device_bytes = 79 * GIB,
     .host_bytes = 1024 * GIB,
     .host_ranks = 8,
     .peak_flops = 312 * TERA,
     .matmul_flops = 240 * TERA,
     .matmul_f32_flops = 15 * TERA,
     .attention_flops = 210 * TERA,
     .memory_bandwidth = 1.7 * TERA,
     .operation_seconds = 4 * MICRO,
     .link = NVLINK(235),
     .network = NETWORK(22),
     .pcie_bandwidth = 26 * GIGA},
    {.name = "b200",
     .devices = "NVIDIA B200",
     .device_bytes = 178 * GIB,
     .host_bytes = 2048 * GIB,
     .host_ranks = 8,
     .peak_flops = 2250 * TERA,
     .matmul_flops = 1540 * TERA,
     .matmul_f32_flops = 56 * TERA,
     .attention_flops = 1360 * TERA,
     .memory_bandwidth = 6.7 * TERA,
     .operation_seconds = 4 * MICRO,
     .link = NVLINK(682),
     .network = NETWORK(45),
     .pcie_bandwidth = 55 * GIGA},
    {.name = "l40s",
     .devices = "NVIDIA L40S",
     .device_bytes = 44 * GIB,
     .host_bytes = 1024 * GIB,
     .host_ranks = 8,
     .peak_flops = 362 * TERA,
     .matmul_flops = 200 * TERA,
     .matmul_f32_flops = 45 * TERA,
     .attention_flops = 180 * TERA,
     .memory_bandwidth = 0.72 * TERA,
     .operation_seconds = 4 * MICRO,
     .link = PCIE(12),
     .network = NETWORK(6),
     .pcie_bandwidth = 26 * GIGA},
    {.name = "rtx4090",
     .devices = "NVIDIA GeForce RTX 4090",
     .device_bytes = 23 * GIB,
     .host_bytes = 256 * GIB,
     .host_ranks = 4,
     .peak_flops = 165 * TERA,
     .matmul_flops = 145 * TERA,
     .matmul_f32_flops = 45 * TERA,
     .attention_flops = 130 * TERA,
     .memory_bandwidth = 0.84 * TERA,
     .operation_seconds = 4 * MICRO,
     .link = PCIE(8),
     .network = NETWORK(0.3),
     .pcie_bandwidth = 26 * GIGA},
    {.devices = "NVIDIA RTX A6000", .peak_flops = 154.85 * TERA},
    {.devices = "NVIDIA H100 PCIe", .peak_flops = 756 * TERA},
    {.devices = "NVIDIA H100 NVL", .peak_flops = 835 * TERA},
    {.devices = "NVIDIA GH200 *", .peak_flops = 989 * TERA},
    {.devices = "NVIDIA GB200", .peak_flops = 2500 * TERA},
    {.name = "cpu",
     .devices = "",
     .is_cpu = true,
     .matmul_flops = 80 * GIGA,
     .matmul_f32_flops = 80 * GIGA,
     .attention_flops = 50 * GIGA,
     .memory_bandwidth = 10 * GIGA,
     .operation_seconds = 2 * MICRO,
     .link = {1.5 * GIGA, 60 * MICRO},
     .network = {1 * GIGA, 100 * MICRO},
     .pcie_bandwidth = 5 * GIGA},
};

const Hardware *hardware_find(const char *name) {
    for (int i = 0; i < COUNT_OF(table); i++)
        if (table[i].name && strcmp(table[i].name, name) == 0)
            return &table[i];
    return NULL;
}

static const Hardware *match(const char *device_name) {
    for (int i = 0; i < COUNT_OF(table); i++)
        if (!table[i].is_cpu && fnmatch(table[i].devices, device_name, 0) == 0)
            return &table[i];
    return NULL;
}

const Hardware *hardware_of_device(const char *device_name) {
    const Hardware *row = match(device_name);
    return row && row->name ? row : NULL;
}

const Hardware *hardware_for_choices(const char *backend, const char *device_name) {
    if (strcmp(backend, "cpu") == 0)
        return hardware_find("cpu");
    const Hardware *own = device_name ? hardware_of_device(device_name) : NULL;
    return own ? own : hardware_find("h100");
}

double hardware_peak_flops(const char *device_name) {
    const Hardware *row = match(device_name);
    return row ? row->peak_flops : 0;
}
