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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_count_through_the_axes_innermost_first),
        cmocka_unit_test(context_ranks_shard_the_state_but_not_the_batch),
        cmocka_unit_test(neighbours_divide_the_experts_and_the_rest_of_a_copy_shards_them),
        cmocka_unit_test(experts_get_no_group_that_the_mesh_has_or_that_the_model_does_not_need)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
