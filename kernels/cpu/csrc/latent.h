// Unfolds a latent cache, which stores each key once, into the groups that attention reads.
#pragma once

#include "kv_pool.h"

INLINE ElementType unfolded_type(ElementType type) {
    return type == BFLOAT16_DOT ? BFLOAT16_DOT : FLOAT32;
}

// keys: GROUP_KEYS of them in the pool. The group gets them both as its keys and as its values, in
// the unfolded type. Up to a vector after its end is overwritten.
void latent_unfold(const KvPool *pool, const char *const *keys, char *group);
