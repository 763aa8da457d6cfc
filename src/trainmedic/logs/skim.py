"""Cuts a log of any size down to the parts worth parsing, in one pass and in constant memory.

A short log is kept whole. Of a long one there remain its start, its end, and the text around each
keyword in two places: where it last appeared, and where its last unbroken series of appearances
began. The job lived through any earlier series.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice

CONTEXT_BYTES = 8 * 2**10  # on each side of a keyword
_PARTIAL_LINE_BYTES = 2**10
_FLOOD_BLOCKS = 16  # a keyword floods a log if it is in this many blocks in a row
_MAX_FLOODS = 4  # each one compiles the search again
_PIECES_AHEAD = 3

_Hits = dict[bytes, int]  # where each keyword first ends in a block


@dataclass(frozen=True)
class Excerpt:
    """A part of a log, with the offset and the line at which it starts."""

    offset: int
    line: int
    data: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.data)

    def part(self, start: int, end: int) -> "Excerpt":
        """Return the excerpt of `data[start:end]`."""
        start = max(start, 0)
        line = self.line + _count_newlines(self.data[:start])
        return Excerpt(self.offset + start, line, self.data[start:end])


class KeywordFinder:
    """A search for a thousand keywords at once, at about the speed of reading.

    Hyperscan pays for each repeat of a keyword, so those that flood a log move to a plain search,
    which stops at the first.
    """

    def __init__(self, keywords: Iterable[str]) -> None:
        self._rare = frozenset(keyword.encode() for keyword in keywords)
        self._common: frozenset[bytes] = frozenset()
        self._streaks: dict[bytes, int] = {}
        self._floods = 0

    def find(self, block: bytes) -> _Hits:
        """Return where each keyword first ends in the next block of a log."""
        hits = _compile_search(self._rare)(block)
        self._streaks = {word: self._streaks.get(word, 0) + 1 for word in hits}
        hits |= _search_plainly(self._common, block)
        flood = {word for word, streak in self._streaks.items() if streak >= _FLOOD_BLOCKS}
        if flood and flood != self._rare and self._floods < _MAX_FLOODS:
            self._rare -= flood
            self._common |= flood
            self._floods += 1
        elif not self._common <= hits.keys():  # a flood has ended, and a search in vain is slow
            self._rare |= self._common
            self._common = frozenset()
        return hits


def _search_plainly(words: Iterable[bytes], block: bytes) -> _Hits:
    return {word: start + len(word) for word in words if (start := block.find(word)) >= 0}


@functools.lru_cache(maxsize=2)
def _compile_search(keywords: frozenset[bytes]) -> Callable[[bytes], _Hits]:
    words = list(keywords)
    try:
        import hyperscan
    except ImportError:  # it has no wheel for some processors
        return functools.partial(_search_plainly, words)
    database = hyperscan.Database(mode=hyperscan.HS_MODE_BLOCK)
    database.compile(
        words, list(range(len(words))), flags=hyperscan.HS_FLAG_SINGLEMATCH, literal=True
    )

    def search(block: bytes) -> _Hits:
        hits: _Hits = {}
        database.scan(
            block, lambda index, start, end, flags, context: hits.__setitem__(words[index], end)
        )
        return hits

    return search


def skim(
    blocks: Iterable[bytes], keywords: Callable[[], tuple[str, ...]], budget_bytes: int
) -> list[Excerpt]:
    """Return at most about `budget_bytes` of the log, in order.

    `keywords` is slow, and only called for a log that is longer than that.
    """
    blocks = iter(blocks)
    start = b""
    for block in blocks:
        start += block
        if len(start) > budget_bytes:
            break
    else:
        return [Excerpt(0, 1, start)]

    contexts, log_end = _scan(chain([start], blocks), KeywordFinder(keywords()))
    head = Excerpt(0, 1, start[: budget_bytes // 64])
    tail = log_end.part(len(log_end.data) - budget_bytes // 8, len(log_end.data))
    excerpts = _merge([head, tail, *_newest(contexts, budget_bytes // 2)])
    return [_trim_to_lines(excerpt, log_end.end) for excerpt in excerpts]


def _scan(blocks: Iterator[bytes], finder: KeywordFinder) -> tuple[set[Excerpt], Excerpt]:
    """Return the text around the keywords, and the log's last two blocks."""
    onsets: dict[bytes, Excerpt] = {}
    latest: dict[bytes, Excerpt] = {}
    previous_hits: _Hits = {}
    last_pieces: deque[Excerpt] = deque(maxlen=2)
    for piece, is_last, hits in _search_ahead(_overlap(blocks), finder):
        if not is_last:  # the next piece has a keyword near the end too, with what follows it
            limit = len(piece.data) - CONTEXT_BYTES
            hits = {keyword: end for keyword, end in hits.items() if end <= limit}
        for keyword, context in _contexts(piece, hits):
            if keyword not in previous_hits:
                onsets[keyword] = latest[keyword] = context
            elif hits[keyword] >= CONTEXT_BYTES:
                latest[keyword] = context
        previous_hits = hits
        last_pieces.append(piece)
    return {*onsets.values(), *latest.values()}, _merge(last_pieces)[0]


def _search_ahead(
    pieces: Iterator[tuple[Excerpt, bool]], finder: KeywordFinder
) -> Iterator[tuple[Excerpt, bool, _Hits]]:
    """Add the hits to each piece. A thread searches while the next pieces are read and counted."""
    with ThreadPoolExecutor(1) as searcher:

        def start(data: bytes) -> Callable[[], _Hits]:
            try:
                return searcher.submit(finder.find, data).result
            except RuntimeError:  # no thread is to be had, as when Python is shutting down
                searcher.shutdown()
                return functools.partial(finder.find, data)

        searches = ((piece, is_last, start(piece.data)) for piece, is_last in pieces)
        ahead = deque(islice(searches, _PIECES_AHEAD))
        while ahead:
            ahead.extend(islice(searches, 1))
            piece, is_last, get_hits = ahead.popleft()
            yield piece, is_last, get_hits()


def _contexts(piece: Excerpt, hits: _Hits) -> Iterator[tuple[bytes, Excerpt]]:
    """Yield each keyword with the text around it, counting the lines of `piece` only once."""
    line = piece.line
    counted = 0
    for keyword in sorted(hits, key=hits.__getitem__):
        start = max(hits[keyword] - CONTEXT_BYTES, 0)
        line += _count_newlines(piece.data[counted:start])
        counted = start
        data = piece.data[start : hits[keyword] + CONTEXT_BYTES]
        yield keyword, Excerpt(piece.offset + start, line, data)


def _count_newlines(data: bytes) -> int:
    # Four times as fast as count(), which does not use memchr.
    return len(data) - len(data.replace(b"\n", b""))


def _overlap(blocks: Iterator[bytes]) -> Iterator[tuple[Excerpt, bool]]:
    """Yield each block with the end of the one before it, and whether it is the last."""
    piece = Excerpt(0, 1, next(blocks))
    for block in blocks:
        yield piece, False
        kept = piece.data[-2 * CONTEXT_BYTES :]
        line = piece.line + _count_newlines(piece.data) - _count_newlines(kept)
        piece = Excerpt(piece.end - len(kept), line, kept + block)
    yield piece, True


def _newest(excerpts: set[Excerpt], budget_bytes: int) -> Iterator[Excerpt]:
    """Yield the excerpts from the log's end backwards, until they cover `budget_bytes`."""
    covered_from = max((excerpt.end for excerpt in excerpts), default=0)
    for excerpt in sorted(excerpts, key=lambda excerpt: -excerpt.offset):
        budget_bytes -= min(excerpt.end, covered_from) - excerpt.offset
        covered_from = excerpt.offset
        if budget_bytes < 0:
            return
        yield excerpt


def _merge(excerpts: Iterable[Excerpt]) -> list[Excerpt]:
    """Sort the excerpts, and join those that touch or overlap."""
    merged: list[Excerpt] = []
    for excerpt in sorted(excerpts, key=lambda excerpt: excerpt.offset):
        if merged and excerpt.offset <= merged[-1].end:
            last = merged.pop()
            data = last.data + excerpt.data[last.end - excerpt.offset :]
            excerpt = Excerpt(last.offset, last.line, data)
        merged.append(excerpt)
    return merged


def _trim_to_lines(excerpt: Excerpt, log_bytes: int) -> Excerpt:
    data = excerpt.data
    start = data.find(b"\n", 0, _PARTIAL_LINE_BYTES) + 1 if excerpt.offset else 0
    end = data.rfind(b"\n", -_PARTIAL_LINE_BYTES) + 1 if excerpt.end < log_bytes else 0
    return excerpt.part(start, end or len(data))
