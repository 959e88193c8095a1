"""Ordered parallel mapping with bounded memory, batching, and progress bars."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

from tqdm import tqdm


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, with only a few results pending per thread."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 3 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def split_batches[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` consecutive `items`; the last may be shorter."""
    return map(list, batched(items, size, strict=False))


def track_progress[Item](items: Iterable[Item], total: int, name: str, unit: str) -> Iterable[Item]:
    """Wrap `items` in a progress bar, which is shown on a terminal only, after ten seconds."""
    return tqdm(items, desc=name, total=total, unit=unit, mininterval=1, delay=10, leave=False, disable=None)
