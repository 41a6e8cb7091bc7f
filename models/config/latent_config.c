#include "models/config/latent_config.h"

#include "kernels/operations.h"

static Status check_size(const char *name, int64_t size) {
    if (size % 2 == 0 && size <= ATTENTION_MAX_HEAD_SIZE)
        return OK;
    return fail(ERROR_INPUT, "%s is %lld; it must be even and at most %d", name, (long long)size,
                ATTENTION_MAX_HEAD_SIZE);
}

Status latent_check(const LatentSpec *latent) {
    TRY(check_size("qk_rope_head_dim", latent->rotary_size));
    TRY(check_size("qk_nope_head_dim + qk_rope_head_dim",
                   latent->plain_size + latent->rotary_size));
    return check_size("v_head_dim", latent->value_size);
}

double latent_scale(const LatentSpec *latent, const RopeConfig *rope) {
    double magnitude = yarn_magnitude(rope->factor, rope->mscale_all_dim);
    return attention_scale(latent->plain_size + latent->rotary_size) * magnitude * magnitude;
}
