/* The communicators of a mesh's groups. */
#include <stdio.h>

#include "shard/cluster/agreement.h"
#include "shard/cluster/wire.h"
#include "shard/parallel/mesh.h"

static const Stream streams[GROUP_COUNT] = {
    [GROUP_GATHER] = STREAM_GATHER,        [GROUP_REDUCE] = STREAM_REDUCE,
    [GROUP_REPLICATE] = STREAM_REDUCE,     [GROUP_TENSOR] = STREAM_COMPUTE,
    [GROUP_KV] = STREAM_COMPUTE,           [GROUP_EXPERT] = STREAM_EXCHANGE,
    [GROUP_EXPERT_GATHER] = STREAM_GATHER, [GROUP_EXPERT_REDUCE] = STREAM_REDUCE,
    [GROUP_CONTEXT] = STREAM_COMPUTE,      [GROUP_FORWARD] = STREAM_FORWARD,
    [GROUP_BACKWARD] = STREAM_BACKWARD,    [GROUP_TIED] = STREAM_COMPUTE,
    [GROUP_WORLD] = STREAM_COMPUTE};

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
        int size = mesh_group_size(mesh, group), stride = mesh_group_stride(mesh, group);
        if (size == 1)
            continue;
        int index = mesh_group_rank(mesh, group);
        Members members = {control, group, self->rank - index * stride, stride, size};
        CollectiveSettings settings = {.device = device,
                                       .stream = streams[group],
                                       .rank = index,
                                       .size = size,
                                       .address = self->address.text,
                                       .one_host = self->one_host,
                                       .waits_beside_compute = mesh_group_links_stages(group),
                                       .directory = {&members, publish, lookup}};
        TRY(error_context(collective_create(&settings, &mesh->groups[group]),
                          "connecting the %s group", mesh_group_name(group)));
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
