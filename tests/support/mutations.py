"""Seeded damage to a good input, for parsers that must fail only with our own errors."""

import random

_SPLICES = (
    "",
    "-",
    "-1",
    "0",
    "9" * 30,
    "99999",
    ",",
    ":",
    "\n",
    " ",
    "\0",
    "٣",
    "{",
    "}",
    "[",
    '"',
    "null",
    "..",
)


def damaged(text, count, seed=0):
    """Copies of the text, each with a few spans replaced, repeated or cut."""
    chance = random.Random(seed)
    for _ in range(count):
        copy = text
        for _ in range(chance.randint(1, 3)):
            start = chance.randint(0, len(copy))
            end = start + chance.choice((0, 1, 1, 2, 8, 60))
            copy = copy[:start] + chance.choice((*_SPLICES, copy[start:end] * 2)) + copy[end:]
        yield copy


def damaged_files(files, count, seed=0):
    """Copies of a dump, each with a few files damaged, emptied or missing."""
    chance = random.Random(seed)
    for _ in range(count):
        copy = dict(files)
        for path in chance.sample(sorted(files), chance.randint(1, 6)):
            if chance.random() < 0.3:
                del copy[path]
            else:
                copy[path] = next(damaged(files[path], 1, chance.random()))
        yield copy
