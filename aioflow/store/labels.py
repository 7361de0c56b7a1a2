"""The index of runs' labels. The labels themselves are among a run's facts.

Combinations are indexed too, since no index of single labels can quickly show that two common ones seldom meet.
"""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import combinations

# A run with up to this many labels is indexed under every combination of them. Each one more would double its rows.
MOST_COMBINED = 3


def label_keys(labels: Mapping[str, str]) -> list[str]:
    """A digest has one size, and shows no secret that a label may hold."""
    return [
        hashlib.blake2b(f"{name}\n{value}".encode(errors="replace"), digest_size=12).hexdigest()
        for name, value in labels.items()
    ]


def combined(keys: Iterable[str]) -> str:
    return "".join(sorted(keys))


def among_many(key: str) -> str:
    """Marks a label of a run that has too many to combine. A search for several labels then needs to test each run."""
    return f"{key}+"


def index_keys(labels: Mapping[str, str]) -> list[str]:
    """All that a run with these labels is indexed under."""
    keys = label_keys(labels)
    if len(keys) > MOST_COMBINED:
        return [*keys, *map(among_many, keys)]
    return [combined(some) for count in range(1, len(keys) + 1) for some in combinations(keys, count)]
