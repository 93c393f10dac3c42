"""Count words by map, shuffle and reduce. Each mapper returns one piece for each reducer, as separate objects.

Give it text files. With none, it reads the Python language reference that comes with the interpreter.
"""

import re
import sys
import zlib
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import skate

REDUCERS = 4


def count_words(text: str) -> list[Counter[str]]:
    pieces: list[Counter[str]] = [Counter() for _ in range(REDUCERS)]
    for word, count in Counter(re.findall(r"[^\W\d_]+", text.casefold())).items():
        pieces[zlib.crc32(word.encode()) % REDUCERS][word] = count  # `hash` may differ from one process to the next
    return pieces


def most_common(*pieces: Counter[str]) -> list[tuple[str, int]]:
    """A word's counts all come to one reducer, so its totals are final."""
    return sum(pieces, Counter()).most_common(10)


def read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")


texts = [read(path) for path in sys.argv[1:]] or list(topics.values())

skate.init()

mapper = skate.remote(count_words).options(num_returns=REDUCERS)
reducer = skate.remote(most_common)
mapped = [mapper.remote(text) for text in texts]
leaders = skate.get([reducer.remote(*pieces) for pieces in zip(*mapped, strict=True)])

for word, count in Counter(dict(pair for pairs in leaders for pair in pairs)).most_common(10):
    print(f"{count:7,} {word}")
