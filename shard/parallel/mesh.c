#include "shard/parallel/mesh.h"

#include <stdio.h>

#include "shard/cluster/agreement.h"
#include "shard/cluster/wire.h"

static const struct {
    const char *name;
    Stream stream;
    Axis inner, outer;
} kinds[GROUP_COUNT] = {
    [GROUP_GATHER] = {"gather", STREAM_GATHER, AXIS_CONTEXT, AXIS_SHARD},
    [GROUP_REDUCE] = {"reduce", STREAM_REDUCE, AXIS_CONTEXT, AXIS_SHARD},
    [GROUP_REPLICATE] = {"replicate", STREAM_REDUCE, AXIS_REPLICATE, AXIS_REPLICATE},
    [GROUP_TENSOR] = {"tensor", STREAM_COMPUTE, AXIS_TENSOR, AXIS_TENSOR},
    [GROUP_KV] = {"key/value", STREAM_COMPUTE, AXIS_TENSOR, AXIS_TENSOR},
    [GROUP_WORLD] = {"world", STREAM_COMPUTE, AXIS_TENSOR, AXIS_PIPELINE},
};

/* The distance between neighbours along an axis, in ranks. Past the last axis it is all ranks. */
static int stride_of(const Mesh *mesh, Axis axis) {
    int stride = 1;
    for (Axis inner = 0; inner < axis; inner++)
        stride *= mesh->size[inner];
    return stride;
}

Mesh mesh_at(MeshShape shape, int rank) {
    Mesh mesh = {.rank = rank, .kv_replicas = (int)max64(shape.kv_replicas, 1)};
    for (Axis axis = 0; axis < AXIS_COUNT; axis++) {
        mesh.size[axis] = (int)max64(shape.size[axis], 1);
        mesh.place[axis] = rank / stride_of(&mesh, axis) % mesh.size[axis];
    }
    return mesh;
}

int mesh_group_size(const Mesh *mesh, Group group) {
    if (group == GROUP_KV)
        return mesh->kv_replicas;
    return stride_of(mesh, kinds[group].outer + 1) / stride_of(mesh, kinds[group].inner);
}

int mesh_group_rank(const Mesh *mesh, Group group) {
    return mesh->rank / stride_of(mesh, kinds[group].inner) % mesh_group_size(mesh, group);
}

const char *mesh_group_name(Group group) {
    return kinds[group].name;
}

Axis mesh_group_axis(Group group) {
    return kinds[group].outer;
}

int mesh_data_ranks(const Mesh *mesh) {
    return mesh->size[AXIS_REPLICATE] * mesh->size[AXIS_SHARD];
}

int mesh_data_rank(const Mesh *mesh) {
    return mesh->place[AXIS_REPLICATE] * mesh->size[AXIS_SHARD] + mesh->place[AXIS_SHARD];
}

typedef struct {
    Control *control;
    Group group;
    int first, stride, size;
} Members;

static Status publish(void *context, const char *key, const void *value, int64_t bytes) {
    const Members *members = context;
    char tag[TAG_BYTES];
    snprintf(tag, sizeof tag, "group %d %s", members->group, key);
    for (int i = 0; i < members->size; i++)
        control_send(members->control, members->first + i * members->stride, tag, value, bytes);
    return OK;
}

static Status lookup(void *context, const char *key, void **value, int64_t *bytes) {
    const Members *members = context;
    char tag[TAG_BYTES];
    snprintf(tag, sizeof tag, "group %d %s", members->group, key);
    return control_receive(members->control, ANY_RANK, tag, value, bytes);
}

Status mesh_connect(Mesh *mesh, Control *control, Device *device) {
    const Membership *self = control_membership(control);
    for (Group group = 0; group < GROUP_COUNT; group++) {
        int size = mesh_group_size(mesh, group), stride = stride_of(mesh, kinds[group].inner);
        if (size == 1)
            continue;
        int index = mesh_group_rank(mesh, group);
        Members members = {control, group, self->rank - index * stride, stride, size};
        CollectiveSettings settings = {.device = device,
                                       .stream = kinds[group].stream,
                                       .rank = index,
                                       .size = size,
                                       .address = self->address.text,
                                       .one_host = self->one_host,
                                       .directory = {&members, publish, lookup}};
        TRY(error_context(collective_create(&settings, &mesh->groups[group]),
                          "connecting the %s group", kinds[group].name));
    }
    TRY(agree_to_go_on(control, "the mesh"));
    control_discard(control, "group ");
    return OK;
}

void mesh_disconnect(Mesh *mesh) {
    for (int group = 0; group < GROUP_COUNT; group++) {
        collective_destroy(mesh->groups[group]);
        mesh->groups[group] = NULL;
    }
}

Traffic mesh_traffic(const Mesh *mesh) {
    Traffic traffic = {0};
    for (Group group = 0; group < GROUP_WORLD; group++)
        if (mesh->groups[group])
            traffic.bytes[mesh_group_axis(group)] += mesh->groups[group]->bytes_sent;
    return traffic;
}
