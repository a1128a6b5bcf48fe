"""Making the next batches on another thread while a step runs."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_END = object()


def ahead(items: Iterator[Any], count: int) -> Iterator[Any]:
    """An error arrives in its item's place. The thread ends when the iterator is closed or dropped."""
    thread = ThreadPoolExecutor(1, "gradloom-prefetch")
    try:
        coming = deque(thread.submit(next, items, _END) for _ in range(count))
        while (item := coming.popleft().result()) is not _END:
            coming.append(thread.submit(next, items, _END))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)


class prefetch:
    """The items of any iterable, of which a thread keeps `count` ready. It can be passed over as often."""

    def __init__(self, items: Iterable[Any], count: int = 2) -> None:
        if count < 1:
            raise ValueError(f"prefetch: expected a count of at least 1, got {count}")
        self._items, self._count = items, count

    def __iter__(self) -> Iterator[Any]:
        return ahead(iter(self._items), self._count)

    def __len__(self) -> int:
        return len(self._items)  # type: ignore[arg-type]
