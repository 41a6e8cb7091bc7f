/* The mesh: ranks = replicate × shard × tensor, tensor innermost, and the collectives along it. */
#pragma once

#include "shard/cluster/control.h"
#include "shard/collectives/collective.h"

typedef struct {
    int replicate, shard, tensor;
} MeshPoint; /* the mesh's sizes, or one rank's place in it */

typedef enum {
    GROUP_GATHER,    /* the shard axis, for weights */
    GROUP_REDUCE,    /* the shard axis, for gradients */
    GROUP_REPLICATE, /* the replicate axis */
    GROUP_TENSOR,    /* the tensor axis */
    GROUP_KV,        /* the tensor ranks that hold the same key/value head */
    GROUP_WORLD,
    GROUP_COUNT,
} Group;

typedef struct {
    MeshPoint size, place;
    int kv_replicas;                 /* 1 unless there are more tensor ranks than key/value heads */
    Collective *groups[GROUP_COUNT]; /* NULL for a group of one, and until connected */
} Mesh;

Mesh mesh_at(MeshPoint size, int kv_replicas, int rank);

int mesh_group_size(const Mesh *mesh, Group group);
/* Ranks that differ only along the tensor axis see the same data. */
int mesh_data_ranks(const Mesh *mesh);
int mesh_data_rank(const Mesh *mesh);
const char *mesh_group_name(Group group);

Status mesh_connect(Mesh *mesh, Control *control, Device *device);
void mesh_disconnect(Mesh *mesh);
