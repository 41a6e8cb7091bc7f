/* Attention's shapes as the tables of these programs list them. */
#pragma once

#include "kernels/operations/operations.h"

/* An initialiser that leaves the scale and the strides to attention_packed(). */
#define SIZES(type, sequences, length, query_heads, key_heads, size, keys, rate, documents)        \
    {                                                                                              \
        .dtype = (type), .batch = (sequences), .seq_len = (length), .heads = (query_heads),        \
        .kv_heads = (key_heads), .head_size = (size), .window = (keys), .dropout = (rate),         \
        .has_documents = (documents)                                                               \
    }

#define PACKED_SHAPE(...) attention_packed((AttentionShape)SIZES(__VA_ARGS__))
