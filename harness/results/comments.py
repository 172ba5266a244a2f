"""Keep people's comments in a YAML file that is written afresh."""

from collections import defaultdict
from collections.abc import Iterator

import yaml

Keys = tuple[str, ...]
"""The way from the top of a document to one of its keys."""


def carried_over(old: bytes, new: str) -> str:
    """`new`, with each comment of `old` above the key that it was beside or above."""
    places = dict(_keys(yaml.compose(new, yaml.CSafeLoader)))
    lines = new.splitlines()
    above = defaultdict(list)
    for keys, comment in _comments(old):
        while keys and keys not in places:
            keys = keys[:-1]
        above[places.get(keys, len(lines))].append(comment)
    merged = []
    for number, line in enumerate(lines):
        indent = line.removesuffix(line.lstrip())
        merged += [indent + comment for comment in above[number]] + [line]
    return "\n".join(merged + above[len(lines)]) + "\n"


def _comments(data: bytes) -> Iterator[tuple[Keys, str]]:
    text = yaml.reader.Reader(data).buffer.strip("\ufeff\0")
    first_keys: dict[int, Keys] = {}
    for keys, number in _keys(yaml.compose(text, yaml.CSafeLoader)):
        first_keys.setdefault(number, keys)
    # A "#" before the end of a line's last scalar is part of a name.
    scalars = (t for t in yaml.scan(text, yaml.CSafeLoader) if isinstance(t, yaml.ScalarToken))
    ends = {end.line: end.column for scalar in scalars if (end := scalar.end_mark)}
    waiting = []
    for number, line in enumerate(text.splitlines()):
        if (start := line.find("#", ends.get(number, 0))) >= 0:
            waiting.append(line[start:].rstrip())
        if number in first_keys:
            yield from ((first_keys[number], comment) for comment in waiting)
            waiting = []
    yield from (((), comment) for comment in waiting)


def _keys(node: yaml.Node | None, above: Keys = ()) -> Iterator[tuple[Keys, int]]:
    """Each key, with its line."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield (*above, key.value), key.start_mark.line
        yield from _keys(value, (*above, key.value))
