#include "shard/parallel/mesh.h"

#include <stdio.h>

#include "shard/cluster/agreement.h"
#include "shard/cluster/wire.h"

static const struct {
    const char *name;
    Stream stream;
} kinds[GROUP_COUNT] = {
    [GROUP_GATHER] = {"gather", STREAM_GATHER},       [GROUP_REDUCE] = {"reduce", STREAM_REDUCE},
    [GROUP_REPLICATE] = {"replicate", STREAM_REDUCE}, [GROUP_TENSOR] = {"tensor", STREAM_COMPUTE},
    [GROUP_KV] = {"key/value", STREAM_COMPUTE},       [GROUP_WORLD] = {"world", STREAM_COMPUTE},
};

Mesh mesh_at(MeshPoint size, int kv_replicas, int rank) {
    MeshPoint place = {rank / size.tensor / size.shard, rank / size.tensor % size.shard,
                       rank % size.tensor};
    return (Mesh){.size = size, .place = place, .kv_replicas = kv_replicas};
}

int mesh_group_size(const Mesh *mesh, Group group) {
    switch (group) {
    case GROUP_GATHER:
    case GROUP_REDUCE: return mesh->size.shard;
    case GROUP_REPLICATE: return mesh->size.replicate;
    case GROUP_TENSOR: return mesh->size.tensor;
    case GROUP_KV: return mesh->kv_replicas;
    default: return mesh_data_ranks(mesh) * mesh->size.tensor;
    }
}

/* The distance between neighbours of a group, in ranks. */
static int group_stride(const Mesh *mesh, Group group) {
    if (group == GROUP_REPLICATE)
        return mesh->size.shard * mesh->size.tensor;
    return group == GROUP_GATHER || group == GROUP_REDUCE ? mesh->size.tensor : 1;
}

int mesh_data_ranks(const Mesh *mesh) {
    return mesh->size.replicate * mesh->size.shard;
}

int mesh_data_rank(const Mesh *mesh) {
    return mesh->place.replicate * mesh->size.shard + mesh->place.shard;
}

const char *mesh_group_name(Group group) {
    return kinds[group].name;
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
        int size = mesh_group_size(mesh, group), stride = group_stride(mesh, group);
        if (size == 1)
            continue;
        int index = self->rank / stride % size;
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
