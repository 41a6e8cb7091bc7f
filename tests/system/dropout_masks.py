"""Dropout's masks as kernels/operations/mask.h defines them, for the references to use."""

import functools

import numpy as np
import torch


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def bits(key, position):
    return mix((key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64)


def key_of(key, *purposes):
    return functools.reduce(
        lambda key, purpose: bits(mix(key ^ 0x5851F42D4C957F2D), purpose), purposes, key
    )


def step_key(seed, step):
    return key_of(2**64 - 1 - seed, step, -1)


def drop(x, p, key):
    """`x` is [batch, length, width], or attention's [batch, heads, length, length]."""
    batch, heads, length, width = x.shape if x.dim() == 4 else x[:, None].shape
    head_keys = [key_of(key, *place) for place in np.ndindex(batch, heads)]
    rows = np.array([[bits(head, t)] for head in head_keys for t in range(length)], np.uint64)
    word = (rows.astype(np.uint32) + np.arange(width, dtype=np.uint32)) * np.uint32(0x9E3779B1)
    word = ((word ^ word >> 16) + (rows >> 32).astype(np.uint32)) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    kept = (word ^ word >> 16) >= np.float32(p) * 2.0**32
    return x * torch.tensor(kept).view(x.shape) / (1 - p)
