"""Count words with MapReduce. Give it text files, folders or globs, or it reads Python's own licence."""

import re
import sys
import sysconfig
from collections.abc import Iterator

from skate import data


def words(row: dict[str, str]) -> Iterator[tuple[str, int]]:
    return ((word, 1) for word in re.findall(r"\w+", row["text"].lower()))


def total(word: str, counts: list[int]) -> int:
    return sum(counts)


if __name__ == "__main__":
    lines = data.read_text(sys.argv[1:] or f"{sysconfig.get_path('stdlib')}/LICENSE.txt")
    counts = lines.map_reduce(words, total, combiner=total)
    for row in counts.sort(["value", "key"], descending=[True, False]).take(10):
        print(f"{row['value']:8,} {row['key']}")
