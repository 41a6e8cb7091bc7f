#include "engine/run/files/lineage.h"

#include "base/numbers.h"
#include "shard/cluster/launch.h"

json_t *lineage_of(const json_t *manifest) {
    json_t *forks = json_object_get(manifest, LINEAGE_KEY);
    json_t *requests = json_object_get(manifest, "branches");
    if (json_is_array(forks))
        return json_deep_copy(forks);
    /* Without the list, it is known what was requested, but not when. */
    return json_array_size(requests) > 0
               ? json_pack("[{s:i, s:o}]", "step", 0, "requests", json_deep_copy(requests))
               : json_array();
}

static json_t *of_last(const json_t *lineage, const char *key) {
    return json_object_get(json_array_get(lineage, json_array_size(lineage) - 1), key);
}

static void add(json_t *lineage, int64_t step, json_t *requests, json_t *given) {
    json_array_append_new(lineage, json_pack("{s:I, s:o, s:o*, s:o*}", "step", (json_int_t)step,
                                             "id", json_hex(launch_random_token()), "requests",
                                             requests, "given", given));
}

void lineage_fork(json_t *lineage, int64_t step, json_t *request, json_t *given) {
    add(lineage, step, request ? json_pack("[o]", request) : NULL, given);
}

void lineage_lengthen(json_t *lineage, int64_t step) {
    add(lineage, step, json_deep_copy(of_last(lineage, "requests")),
        json_deep_copy(of_last(lineage, "given")));
}

const json_t *lineage_requests(const json_t *lineage) {
    return of_last(lineage, "requests");
}

bool lineage_gave_more(const json_t *lineage, const json_t *given) {
    const json_t *before = of_last(lineage, "given");
    for (size_t i = 0; i < json_array_size(before); i++)
        if (!json_lists(given, json_array_get(before, i)))
            return true;
    return false;
}

static int64_t up_to(const json_t *fork, int64_t step) {
    return fork ? min64(step, json_integer_value(json_object_get(fork, "step"))) : step;
}

int64_t lineage_shared_step(const json_t *one, const json_t *other, int64_t step) {
    size_t same = 0;
    while (json_equal(json_array_get(one, same), json_array_get(other, same)))
        same++;
    return up_to(json_array_get(one, same), up_to(json_array_get(other, same), step));
}
