"""Detects misspelled class names, in time linear in the number of names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from difflib import get_close_matches

# A name may be a typo if it has at most MAX_RARE_COUNT images and a similar name has MIN_COUNT_RATIO times as many.
MAX_RARE_COUNT = 2
MIN_COUNT_RATIO = 3
# A difflib ratio. One substitution in four letters reaches it, as does one insertion in three; "cat" and "car" do not.
MIN_SIMILARITY = 0.74
MAX_NAMES_PER_NGRAM = 40  # a very frequent n-gram is uninformative, so only its first names are counted
MAX_CANDIDATE_COUNT = 5


class NgramIndex:
    """An inverted index of `names` by character bigram and trigram, which limits the number of string comparisons."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names_by_ngram: dict[str, list[str]] = defaultdict(list)
        for name in names:
            for ngram in _list_ngrams(name):
                self._names_by_ngram[ngram].append(name)

    def find_similar(self, query: str) -> list[str]:
        """Return up to `MAX_CANDIDATE_COUNT` names, those that share the most n-grams with `query` first."""
        shared_counts = Counter[str]()
        for ngram in _list_ngrams(query):
            shared_counts.update(self._names_by_ngram.get(ngram, [])[:MAX_NAMES_PER_NGRAM])
        return [name for name, _ in shared_counts.most_common(MAX_CANDIDATE_COUNT)]


def _list_ngrams(name: str) -> list[str]:
    """Return the distinct bigrams and trigrams of `name`, padded with start and end markers."""
    padded = f"^{name}$"
    ngrams = [padded[start : start + length] for length in (2, 3) for start in range(len(padded) - length + 1)]
    return list(dict.fromkeys(ngrams))


def find_misspellings(image_counts: Counter[str]) -> dict[str, str]:
    """Map each probably misspelled class name in `image_counts` to the more frequent name that it resembles.

    A name is misspelled if it differs from a more frequent one only in case, whitespace or Unicode form, or if it is
    rare and is an anagram or a close match of a much more frequent one. Names that differ only in digits are distinct.
    """
    ranked_counts = image_counts.most_common()
    # For each rare count that occurs, an index of the names that are frequent enough to be the correct spelling.
    indexes_by_count = {}
    for rare_count in set(image_counts.values()).intersection(range(MAX_RARE_COUNT + 1)):
        min_count = MIN_COUNT_RATIO * max(rare_count, 1)
        indexes_by_count[rare_count] = NgramIndex(name for name, count in ranked_counts if count >= min_count)
    most_frequent_anagrams = {"".join(sorted(name)): name for name, _ in reversed(ranked_counts)}
    corrections: dict[str, str] = {}
    canonical_names: dict[str, str] = {}  # by normalized name: its most frequent spelling
    for name, count in ranked_counts:
        # Single characters are not normalized: "a" and "A" are different classes in a dataset of letters.
        normalized_name = _normalize_name(name) if len(name) > 1 else name
        canonical_name = canonical_names.setdefault(normalized_name, name)
        if canonical_name != name:
            corrections[name] = canonical_name
        elif count <= MAX_RARE_COUNT:
            min_count = MIN_COUNT_RATIO * max(count, 1)
            similar_names = [most_frequent_anagrams["".join(sorted(name))], *indexes_by_count[count].find_similar(name)]
            candidates = [
                candidate
                for candidate in similar_names
                if image_counts[candidate] >= min_count and _remove_digits(candidate) != _remove_digits(name)
            ]
            matches = [candidate for candidate in candidates if sorted(candidate) == sorted(name)]
            if not matches:
                matches = get_close_matches(name, candidates, 1, MIN_SIMILARITY)
            if matches:
                corrections[name] = matches[0]
    return corrections


def _normalize_name(name: str) -> str:
    """Return `name` in NFKC, case-folded and with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _remove_digits(name: str) -> str:
    return re.sub(r"\d", "", name)
