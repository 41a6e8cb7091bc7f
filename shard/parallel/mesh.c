#include "shard/parallel/mesh.h"

/* Over NVLink NCCL would take up to 32 multiprocessors for a call. Transformer Engine overlaps its
 * exchanges on 16. A pipeline's receive holds its own for as long as it waits, so it gets fewer. */
enum { OVERLAPPING_CHANNELS = 16, WAITING_CHANNELS = 8 };

static const struct {
    const char *name;
    Axis inner, outer;
} kinds[GROUP_COUNT] = {
    [GROUP_GATHER] = {"gather", AXIS_CONTEXT, AXIS_SHARD},
    [GROUP_REDUCE] = {"reduce", AXIS_CONTEXT, AXIS_SHARD},
    [GROUP_REPLICATE] = {"replicate", AXIS_REPLICATE, AXIS_REPLICATE},
    [GROUP_TENSOR] = {"tensor", AXIS_TENSOR, AXIS_TENSOR},
    [GROUP_KV] = {"key/value", AXIS_TENSOR, AXIS_TENSOR},
    [GROUP_EXPERT] = {"expert", AXIS_TENSOR, AXIS_SHARD},
    [GROUP_EXPERT_GATHER] = {"experts' gather", AXIS_TENSOR, AXIS_SHARD},
    [GROUP_EXPERT_REDUCE] = {"experts' reduce", AXIS_TENSOR, AXIS_SHARD},
    [GROUP_CONTEXT] = {"context", AXIS_CONTEXT, AXIS_CONTEXT},
    [GROUP_FORWARD] = {"pipeline's forward", AXIS_PIPELINE, AXIS_PIPELINE},
    [GROUP_BACKWARD] = {"pipeline's backward", AXIS_PIPELINE, AXIS_PIPELINE},
    [GROUP_TIED] = {"tied embedding's", AXIS_PIPELINE, AXIS_PIPELINE},
    [GROUP_WORLD] = {"world", AXIS_TENSOR, AXIS_PIPELINE},
};

/* The distance between neighbours along an axis, in ranks. Past the last axis it is all ranks. */
static int stride_of(const Mesh *mesh, Axis axis) {
    int stride = 1;
    for (Axis inner = 0; inner < axis; inner++)
        stride *= mesh->size[inner];
    return stride;
}

Mesh mesh_at(MeshShape shape, int rank) {
    Mesh mesh = {.rank = rank,
                 .kv_replicas = (int)max64(shape.kv_replicas, 1),
                 .experts = shape.experts,
                 .tied = shape.tied,
                 .narrows = shape.narrows};
    for (Axis axis = 0; axis < AXIS_COUNT; axis++) {
        mesh.size[axis] = (int)max64(shape.size[axis], 1);
        mesh.place[axis] = rank / stride_of(&mesh, axis) % mesh.size[axis];
    }
    return mesh;
}

Mesh mesh_of_rank(const Mesh *mesh, int rank) {
    MeshShape shape = {.kv_replicas = mesh->kv_replicas,
                       .experts = mesh->experts,
                       .tied = mesh->tied,
                       .narrows = mesh->narrows};
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        shape.size[axis] = mesh->size[axis];
    return mesh_at(shape, rank);
}

static bool shards_experts(Group group) {
    return group == GROUP_EXPERT_GATHER || group == GROUP_EXPERT_REDUCE;
}

static int last_stage(const Mesh *mesh) {
    return mesh->size[AXIS_PIPELINE] - 1;
}

static bool shares_tied_embedding(const Mesh *mesh) {
    return mesh->tied && last_stage(mesh) > 0 && mesh->place[AXIS_PIPELINE] % last_stage(mesh) == 0;
}

int mesh_group_stride(const Mesh *mesh, Group group) {
    if (group == GROUP_TIED && shares_tied_embedding(mesh))
        return last_stage(mesh) * stride_of(mesh, AXIS_PIPELINE);
    return shards_experts(group) ? mesh_group_size(mesh, GROUP_EXPERT)
                                 : stride_of(mesh, kinds[group].inner);
}

int mesh_group_size(const Mesh *mesh, Group group) {
    if (group == GROUP_KV)
        return mesh->kv_replicas;
    if (group == GROUP_TIED)
        return shares_tied_embedding(mesh) ? 2 : 1;
    int experts = (int)max64(mesh->experts, 1), span = stride_of(mesh, kinds[group].outer + 1);
    if (group == GROUP_EXPERT)
        return experts;
    if (shards_experts(group)) /* a communicator takes memory, so none is made twice */
        return mesh->experts && experts != mesh->size[AXIS_TENSOR] ? span / experts : 1;
    return span / stride_of(mesh, kinds[group].inner);
}

int mesh_group_rank(const Mesh *mesh, Group group) {
    return mesh->rank / mesh_group_stride(mesh, group) % mesh_group_size(mesh, group);
}

const char *mesh_group_name(Group group) {
    return kinds[group].name;
}

int mesh_pipeline_peer(const Mesh *mesh, Group group, bool sending) {
    int ranks = mesh->size[AXIS_PIPELINE], step = (group == GROUP_FORWARD) == sending ? 1 : -1;
    return (mesh->place[AXIS_PIPELINE] + step + ranks) % ranks;
}

bool mesh_group_links_stages(Group group) {
    return group == GROUP_FORWARD || group == GROUP_BACKWARD;
}

bool mesh_group_trades(Group group) {
    return group == GROUP_TENSOR || group == GROUP_EXPERT || group == GROUP_CONTEXT;
}

bool mesh_group_narrows(const Mesh *mesh, Group group) {
    return mesh->narrows &&
           (group == GROUP_REDUCE || group == GROUP_EXPERT_REDUCE || group == GROUP_REPLICATE);
}

int mesh_group_near(const Mesh *mesh, Group group, int host_ranks) {
    int size = mesh_group_size(mesh, group), stride = mesh_group_stride(mesh, group);
    if (host_ranks % (size * stride) == 0)
        return size;
    return host_ranks % stride == 0 && size * stride % host_ranks == 0 ? host_ranks / stride : 1;
}

int mesh_group_channels(Group group) {
    if (group == GROUP_KV || group == GROUP_CONTEXT || group == GROUP_TIED || group == GROUP_WORLD)
        return 0;
    return mesh_group_links_stages(group) ? WAITING_CHANNELS : OVERLAPPING_CHANNELS;
}

Sharers mesh_group_sharers(const Mesh *mesh, Group group) {
    return mesh_group_size(mesh, group) > 1 ? 1u << group : 0;
}

int mesh_group_traffic(Group group) {
    return group == GROUP_EXPERT ? TRAFFIC_EXPERTS : (int)kinds[group].outer;
}

int mesh_data_ranks(const Mesh *mesh) {
    return mesh->size[AXIS_REPLICATE] * mesh->size[AXIS_SHARD];
}

int mesh_data_rank(const Mesh *mesh) {
    return mesh->place[AXIS_REPLICATE] * mesh->size[AXIS_SHARD] + mesh->place[AXIS_SHARD];
}

Traffic mesh_traffic(const Mesh *mesh) {
    Traffic traffic = {0};
    for (Group group = 0; group < GROUP_WORLD; group++)
        if (mesh->groups[group])
            traffic.bytes[mesh_group_traffic(group)] += mesh->groups[group]->bytes_sent;
    return traffic;
}
