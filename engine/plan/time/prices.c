#include "engine/plan/time/prices.h"

#include "kernels/cuda_sizing/attention_workspace.h"

/* Of a GPU's plain attention kernel beside cuDNN's, by calculation. */
static const double PLAIN_ATTENTION_SLOWDOWN = 30;

Load matmul_load(DType dtype, double m, double n, double k, double c_bytes) {
    return (Load){2 * m * n * k, (m + n) * k * (double)dtype_size(dtype) + m * n * c_bytes};
}

double attention_flops(const AttentionShape *shape, double extra_keys) {
    double length = (double)shape->seq_len, reach = shape->window ? (double)shape->window : length;
    /* Those that the mean query sees. */
    double keys = shape->mask == ATTENTION_CAUSAL ? reach * (1 - reach / length / 2) : length;
    return 2 * (double)(shape->batch * shape->heads * (shape->head_size + shape->value_size)) *
           length * (keys + extra_keys);
}

/* Three matmuls with the state, and four with the other tokens of a chunk. */
double delta_flops(const DeltaShape *shape) {
    int64_t each = 3 * shape->key_size * shape->value_size +
                   2 * DELTA_CHUNK * (shape->key_size + shape->value_size);
    return 2 * (double)(shape->batch * shape->seq_len * shape->value_heads) * (double)each;
}

static double matmul_rate(const Prices *prices) {
    const Hardware *hardware = prices->hardware;
    return prices->dtype == DTYPE_F32 ? hardware->matmul_f32_flops : hardware->matmul_flops;
}

static double matmul_seconds(const Hardware *hardware, double rate, Load load) {
    return hardware->operation_seconds + load.flops / rate + load.bytes / hardware->memory.operands;
}

double price_matmul(const Prices *prices, Load load) {
    return matmul_seconds(prices->hardware, matmul_rate(prices), load);
}

double price_fp8_matmul(const Prices *prices, Load load) {
    const Hardware *hardware = prices->hardware;
    return matmul_seconds(hardware, fmax(hardware->matmul_fp8_flops, hardware->matmul_flops), load);
}

/* Whether no GPU's cuDNN takes it. At great lengths that depends on the heads that the mesh leaves
 * a rank. In fp32 it never does, which that type's rate stands for. */
static bool falls_back(const Prices *prices, const AttentionShape *shape) {
    return !prices->hardware->is_cpu && dtype_is_16_bit(shape->dtype) &&
           fused_attention_workspace(shape, false, &(int64_t){0}) != OK;
}

double price_attention(const Prices *prices, const AttentionShape *shape) {
    const Hardware *hardware = prices->hardware;
    double rate = hardware->attention_flops * matmul_rate(prices) / hardware->matmul_flops;
    if (falls_back(prices, shape))
        rate /= PLAIN_ATTENTION_SLOWDOWN;
    return hardware->operation_seconds + attention_flops(shape, hardware->attention_keys) / rate;
}

double price_delta(const Prices *prices, const DeltaShape *shape) {
    return prices->hardware->operation_seconds + delta_flops(shape) / prices->hardware->delta_flops;
}

double price_sweeps(const Prices *prices, int operations, double elements) {
    const Hardware *hardware = prices->hardware;
    return operations * hardware->operation_seconds +
           elements * (double)dtype_size(prices->dtype) / hardware->memory.activations;
}

/* The members of a group that one host has. A run of ranks that neither divides a host's nor is
 * whole hosts will somewhere straddle two, and the slowest group sets the pace. */
static int members_on_a_host(const Prices *prices, const Mesh *mesh, Group group) {
    int size = mesh_group_size(mesh, group), stride = mesh_group_stride(mesh, group);
    int span = size * stride, host = prices->node_ranks;
    if (prices->ranks <= host || host % span == 0)
        return size;
    return (int)max64(1, span < host ? size / 2 : host / stride);
}

/* Across hosts, a ring uses the adapters of all its members on each. */
double price_ring(const Prices *prices, const Mesh *mesh, Group group, double sent) {
    const Hardware *hardware = prices->hardware;
    int size = mesh_group_size(mesh, group), near = members_on_a_host(prices, mesh, group);
    int far_hops = (int)divide_up(size, near) - 1;
    double bandwidth = hardware->link.bandwidth;
    if (far_hops > 0)
        bandwidth = fmin(bandwidth, near * hardware->network.bandwidth);
    return size == 1 ? 0
                     : (size - 1 - far_hops) * hardware->link.latency +
                           far_hops * hardware->network.latency + sent / bandwidth;
}

/* What leaves the host goes through the rank's own adapter, while the rest goes over the link. */
double price_all_to_all(const Prices *prices, const Mesh *mesh, Group group, double sent) {
    const Hardware *hardware = prices->hardware;
    int size = mesh_group_size(mesh, group), near = members_on_a_host(prices, mesh, group);
    if (size == 1)
        return 0;
    double each = sent / (size - 1);
    double within = hardware->link.latency + (near - 1) * each / hardware->link.bandwidth;
    double across = hardware->network.latency + (size - near) * each / hardware->network.bandwidth;
    return near == size ? within : fmax(within, across);
}

double price_narrow_scatter(const Prices *prices, const Mesh *mesh, Group group, double sent) {
    int size = mesh_group_size(mesh, group),
        near = mesh_group_near(mesh, group, prices->node_ranks);
    if (near == 1 || near == size)
        return price_all_to_all(prices, mesh, group, sent);
    int hosts = size / near;
    double each = sent / (size - 1);
    return price_send(prices, 0, 0, (near - 1) * hosts * each) +
           price_send(prices, 0, prices->node_ranks, (hosts - 1) * each);
}

double price_send(const Prices *prices, int from, int to, double bytes) {
    bool is_near = from / prices->node_ranks == to / prices->node_ranks;
    LinkRate link = is_near ? prices->hardware->link : prices->hardware->network;
    return link.latency + bytes / link.bandwidth;
}

double price_offload(const Prices *prices, double bytes) {
    const Hardware *hardware = prices->hardware;
    return bytes / fmin(hardware->pcie_bandwidth, hardware->host_bandwidth / prices->node_ranks);
}

double price_exposed(const Prices *prices, double traffic, double beside) {
    return traffic - (1 - prices->hardware->contention) * fmin(traffic, beside);
}
