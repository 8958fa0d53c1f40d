"""The long sweeps try a seeded sample, unless GPUKIT_FULL_SWEEP is set."""

import os
import random


def sample(entries, share):
    entries = list(entries)
    if os.environ.get("GPUKIT_FULL_SWEEP"):
        return entries
    return random.Random(0).sample(entries, round(len(entries) * share))
