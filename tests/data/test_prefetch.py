import threading

import pytest

from dcnn.data.prefetch import get_default_worker_count, map_range


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("count", [0, 1, 100])
def test_map_range_keeps_order(workers, count):
    assert list(map_range(lambda index: index**2, count, workers)) == [index**2 for index in range(count)]


def test_map_range_bounds_lookahead_and_ends_its_threads():
    started_indices, initial_threads = [], set(threading.enumerate())
    results = map_range(started_indices.append, 10**6, workers=2)
    next(results)
    results.close()
    assert 0 < len(started_indices) <= 25
    assert set(threading.enumerate()) <= initial_threads


def test_map_range_raises_when_item_is_due():
    results = map_range(lambda index: 1 / (3 - index), 10, workers=2)
    assert [next(results) for _ in range(3)] == [1 / 3, 1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_default_worker_count_divides_cores_among_ranks(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(24), raising=False)
    monkeypatch.setattr("os.environ", {})
    assert [get_default_worker_count(rank_count) for rank_count in (1, 4, 48)] == [16, 6, 1]
