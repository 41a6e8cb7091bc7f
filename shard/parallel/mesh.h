/* The device mesh: a job's ranks as a grid with named axes, and the process groups along them. */
#pragma once

#include "kernels/arena.h"
#include "shard/cluster/control.h"
#include "shard/collectives/collective.h"

/* Innermost first: neighbours along the tensor axis are neighbouring ranks. */
typedef enum {
    AXIS_TENSOR,    /* splits each layer */
    AXIS_CONTEXT,   /* splits each sequence */
    AXIS_SHARD,     /* splits the batch and the state, as FSDP does */
    AXIS_REPLICATE, /* splits the batch and copies the state, as DDP does */
    AXIS_PIPELINE,  /* splits the layers */
    AXIS_COUNT,
} Axis;

typedef struct {
    int size[AXIS_COUNT]; /* an axis that is left out has one rank */
    int kv_replicas;      /* tensor ranks that share a GQA head, likewise */
    int experts;          /* ranks that divide a layer's experts; 0 for a model that has none */
    bool tied;            /* the head is the embedding, and it trains */
    bool narrows;         /* shards and replicas reduce gradients as narrow_reduction.h does */
} MeshShape;

#define ONE_RANK ((MeshShape){.kv_replicas = 1})

/* A group spans a run of neighbouring axes, and has a communicator of its own.
 *
 * Experts add no axis. They see the ranks of the first three as another grid: neighbours divide the
 * experts among them, and the ranks that have the same experts shard those. */
typedef enum {
    GROUP_GATHER, /* the ranks that shard one copy of the state, for its weights */
    GROUP_REDUCE, /* the same ranks, for its gradients */
    GROUP_REPLICATE,
    GROUP_TENSOR,
    GROUP_KV,     /* the tensor ranks that hold the same GQA head */
    GROUP_EXPERT, /* the ranks that divide the experts, and send each other tokens */
    /* The ranks that shard the same experts, unless those are GROUP_GATHER's. */
    GROUP_EXPERT_GATHER,
    GROUP_EXPERT_REDUCE,
    GROUP_CONTEXT,
    GROUP_FORWARD,  /* a pipeline's ranks, for hidden states */
    GROUP_BACKWARD, /* the same ranks, for those states' gradients */
    GROUP_TIED,     /* its first and last, where both hold a tied embedding that trains */
    GROUP_WORLD,
    GROUP_COUNT,
} Group;

/* Those that only a model with experts has, and those that only a pipeline has. */
enum {
    EXPERT_GROUPS = GROUP_CONTEXT - GROUP_EXPERT,
    PIPELINE_GROUPS = GROUP_WORLD - GROUP_FORWARD
};

typedef struct {
    int rank;
    int size[AXIS_COUNT], place[AXIS_COUNT];
    int kv_replicas, experts;
    bool tied, narrows;
    Collective *groups[GROUP_COUNT]; /* NULL for a group of one, and until connected */
} Mesh;

/* What one rank sends along each axis, and then within GROUP_EXPERT. */
enum { TRAFFIC_EXPERTS = AXIS_COUNT, TRAFFIC_KINDS };

typedef struct {
    int64_t bytes[TRAFFIC_KINDS];
} Traffic;

Mesh mesh_at(MeshShape shape, int rank);
/* The same mesh as another rank sees it, without communicators. */
Mesh mesh_of_rank(const Mesh *mesh, int rank);

int mesh_group_size(const Mesh *mesh, Group group);
int mesh_group_rank(const Mesh *mesh, Group group);
/* The distance between its members, in ranks. */
int mesh_group_stride(const Mesh *mesh, Group group);
const char *mesh_group_name(Group group);
/* The member of GROUP_FORWARD or GROUP_BACKWARD that this rank sends to, or receives from. */
int mesh_pipeline_peer(const Mesh *mesh, Group group, bool sending);
/* Whether it carries only a pipeline's sends and receives. */
bool mesh_group_links_stages(Group group);
/* Whether each member sends to each other, for activations. */
bool mesh_group_trades(Group group);
/* Whether it reduces gradients as narrow_reduction.h does. */
bool mesh_group_narrows(const Mesh *mesh, Group group);
/* How many members each host has, where every host has `host_ranks` consecutive ranks; 1 if that
 * differs between hosts or between the groups of this kind. */
int mesh_group_near(const Mesh *mesh, Group group, int host_ranks);
/* The most multiprocessors that its calls take from the compute beside them; 0 for no limit. */
int mesh_group_channels(Group group);
/* For a buffer that it sends or receives; none for a group of one. */
Sharers mesh_group_sharers(const Mesh *mesh, Group group);
/* Where a group's traffic counts in a Traffic; any but GROUP_WORLD has a place. */
int mesh_group_traffic(Group group);
/* Data-parallel ranks: those that differ along other axes take the same sequences. */
int mesh_data_ranks(const Mesh *mesh);
int mesh_data_rank(const Mesh *mesh);

Status mesh_connect(Mesh *mesh, Control *control, Device *device);
/* Registers the arena's buffers with their sharers, on every rank or on none. The mesh is
 * disconnected before the arena is freed. */
Status mesh_register(const Mesh *mesh, Control *control, const Arena *arena);
/* It waits for the other ranks, so it belongs before the job's last agreement, after which nothing
 * times such a wait. */
Status mesh_unregister(const Mesh *mesh, Device *device);
void mesh_disconnect(Mesh *mesh);
/* Since it was connected. */
Traffic mesh_traffic(const Mesh *mesh);
