"""Matching of names that differ by a constant prefix or suffix, like 21_training and 21_manual1."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import product, takewhile

from cenn.errors import CennError

type _Tokens = tuple[str, ...]  # A token is a run of digits, or any other single character.


def match_names(names: Collection[str], other_names: Collection[str]) -> dict[str, str]:
    """Map as many `names` to `other_names` as possible, ignoring each one's common affixes.

    If exact equality leaves names unmatched, case and leading zeros are ignored too.
    """
    equal = {name: name for name in names if name in other_names}
    max_count, matches = min(len(names), len(other_names)), [equal]
    if len(equal) == max_count:
        return equal
    for by_key, other_by_key in product(_iter_keyed_names(names), _iter_keyed_names(other_names)):
        match = {name: other_by_key[key] for key, name in by_key.items() if key in other_by_key}
        if len(match) == max_count > 1:
            return match
        matches.append(match)
    best = max(matches, key=len)
    for match in matches:
        if best is not equal and len(match) == len(best) and match != best:
            examples = min(best.items() - match.items()), min(match.items() - best.items())
            raise CennError(
                f"The file names are ambiguous: they could pair as "
                f"{' or as '.join(map(' with '.join, examples))}. "
                "Use the same name for both files of each pair."
            )
    return best


def _iter_keyed_names(names: Collection[str]) -> Iterator[dict[_Tokens, str]]:
    """Yield `names` keyed by what remains without each common prefix and suffix, longest first."""
    normalized = [_tokenize_name(name) for name in names]
    first = normalized[0]
    # A single name shares every token with itself, but its number is never a constant affix.
    is_key_token = str.isdigit if len(names) == 1 and any(map(str.isdigit, first)) else str.isalnum
    affix_lengths = product(
        _find_prefix_lengths(normalized),
        _find_prefix_lengths([tokens[::-1] for tokens in normalized]),
    )
    for prefix_length, suffix_length in sorted(affix_lengths, key=sum, reverse=True):
        keys = [tokens[prefix_length : len(tokens) - suffix_length] for tokens in normalized]
        if any(map(is_key_token, keys[0])) and len(set(keys)) == len(names):
            yield dict(zip(keys, names, strict=True))


def _tokenize_name(name: str) -> _Tokens:
    tokens = re.findall(r"\d+|.", unicodedata.normalize("NFC", name))
    return tuple(token.lstrip("0").casefold() or "0" for token in tokens)


def _find_prefix_lengths(names: list[_Tokens]) -> list[int]:
    """Return the common prefix lengths of `names`: 0, each word boundary, and the maximum."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False))
    prefix = [column[0] for column in columns]
    boundaries = (i for i in range(1, len(prefix)) if not (prefix[i - 1] + prefix[i]).isalpha())
    return sorted({0, *boundaries, len(prefix)})
