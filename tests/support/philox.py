"""Philox4x32-10 in NumPy, and the dropout mask that narrowgauge/dropout.h defines."""

import numpy as np
import torch

WORD = 0xFFFFFFFF


def philox(counter, key):
    """Takes four and two words, which may be arrays."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for step in range(10):
        low, high = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        keys = (key[0] + step * 0x9E3779B9) & WORD, (key[1] + step * 0xBB67AE85) & WORD
        a, b, c, d = (high >> 32) ^ b ^ keys[0], high & WORD, (low >> 32) ^ d ^ keys[1], low & WORD
    return a, b, c, d


def kept(rows, cols, probability, seed, offset, first_row=0):
    calls = -(-cols // 8)
    index = np.arange(first_row * calls, (first_row + rows) * calls, dtype=np.uint64)
    counter = index & WORD, index >> 32, offset & WORD, offset >> 32 & WORD
    words = np.stack(philox(counter, (seed & WORD, seed >> 32 & WORD)), axis=-1)
    draws = words.astype("<u4").view("<u2").reshape(rows, 8 * calls)[:, :cols]
    return torch.from_numpy(draws.astype(np.int64) >= round(probability * 2**16))
