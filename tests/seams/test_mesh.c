/* The mesh's axes and groups, also at sizes that no flag gives. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail /* the project has its own */

#include "shard/parallel/mesh.h"

static const MeshShape shape = {.size = {[AXIS_TENSOR] = 4,
                                         [AXIS_CONTEXT] = 3,
                                         [AXIS_SHARD] = 2,
                                         [AXIS_REPLICATE] = 5,
                                         [AXIS_PIPELINE] = 2},
                                .kv_replicas = 2};

static void ranks_count_through_the_axes_innermost_first(void **state) {
    (void)state;
    int rank = 0;
    for (int pipeline = 0; pipeline < 2; pipeline++)
        for (int data = 0; data < 5 * 2; data++)
            for (int context = 0; context < 3; context++)
                for (int tensor = 0; tensor < 4; tensor++) {
                    Mesh mesh = mesh_at(shape, rank++);
                    const int place[AXIS_COUNT] = {tensor, context, data % 2, data / 2, pipeline};
                    assert_memory_equal(mesh.place, place, sizeof place);
                    assert_int_equal(mesh_data_rank(&mesh), data);
                    assert_int_equal(mesh_group_rank(&mesh, GROUP_GATHER), data % 2 * 3 + context);
                    assert_int_equal(mesh_group_rank(&mesh, GROUP_REPLICATE), data / 2);
                    assert_int_equal(mesh_group_rank(&mesh, GROUP_KV), tensor % 2);
                }
}

static void context_ranks_shard_the_state_but_not_the_batch(void **state) {
    (void)state;
    Mesh mesh = mesh_at(shape, 0);
    assert_int_equal(mesh_group_size(&mesh, GROUP_GATHER), 3 * 2);
    assert_int_equal(mesh_data_ranks(&mesh), 2 * 5);
    assert_int_equal(mesh_group_size(&mesh, GROUP_WORLD), 4 * 3 * 2 * 5 * 2);
}

static void neighbours_divide_the_experts_and_the_rest_of_a_copy_shards_them(void **state) {
    (void)state;
    MeshShape divided = shape;
    divided.experts = 6;
    for (int rank = 0; rank < 4 * 3 * 2 * 5 * 2; rank++) {
        Mesh mesh = mesh_at(divided, rank);
        assert_int_equal(mesh_group_rank(&mesh, GROUP_EXPERT), rank % 6);
        assert_int_equal(mesh_group_size(&mesh, GROUP_EXPERT_GATHER), 4);
        assert_int_equal(mesh_group_rank(&mesh, GROUP_EXPERT_REDUCE), rank % 24 / 6);
    }
}

static void experts_get_no_group_that_the_mesh_has_or_that_the_model_does_not_need(void **state) {
    (void)state;
    MeshShape like_tensor = shape;
    like_tensor.experts = shape.size[AXIS_TENSOR];
    Mesh dense = mesh_at(shape, 0), shared = mesh_at(like_tensor, 0);
    for (Group group = GROUP_EXPERT; group < GROUP_EXPERT + EXPERT_GROUPS; group++) {
        assert_int_equal(mesh_group_size(&dense, group), 1);
        assert_int_equal(mesh_group_size(&shared, group), group == GROUP_EXPERT ? 4 : 1);
    }
}

static void each_message_is_received_from_the_rank_that_sends_it(void **state) {
    (void)state;
    MeshShape ring = {.size[AXIS_PIPELINE] = 3};
    for (int rank = 0; rank < 3; rank++) {
        Mesh mesh = mesh_at(ring, rank), next = mesh_at(ring, (rank + 1) % 3);
        assert_int_equal(mesh_pipeline_peer(&mesh, GROUP_FORWARD, true), next.rank);
        assert_int_equal(mesh_pipeline_peer(&next, GROUP_FORWARD, false), rank);
        assert_int_equal(mesh_pipeline_peer(&next, GROUP_BACKWARD, true), rank);
        assert_int_equal(mesh_pipeline_peer(&mesh, GROUP_BACKWARD, false), next.rank);
    }
}

static void only_the_first_and_last_stages_share_a_tied_embedding(void **state) {
    (void)state;
    MeshShape tied = {.size = {[AXIS_SHARD] = 2, [AXIS_PIPELINE] = 4}, .tied = true};
    for (int rank = 0; rank < 8; rank++) {
        Mesh mesh = mesh_at(tied, rank);
        bool at_an_end = rank < 2 || rank >= 6;
        assert_int_equal(mesh_group_size(&mesh, GROUP_TIED), at_an_end ? 2 : 1);
        assert_int_equal(mesh_group_rank(&mesh, GROUP_TIED), rank >= 6);
        if (at_an_end)
            assert_int_equal(mesh_group_stride(&mesh, GROUP_TIED), 6);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_count_through_the_axes_innermost_first),
        cmocka_unit_test(context_ranks_shard_the_state_but_not_the_batch),
        cmocka_unit_test(each_message_is_received_from_the_rank_that_sends_it),
        cmocka_unit_test(only_the_first_and_last_stages_share_a_tied_embedding),
        cmocka_unit_test(neighbours_divide_the_experts_and_the_rest_of_a_copy_shards_them),
        cmocka_unit_test(experts_get_no_group_that_the_mesh_has_or_that_the_model_does_not_need)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
