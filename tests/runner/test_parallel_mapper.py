"""Workers that have finished their fits share the rendering of figures with the main process."""

import os
import threading
from contextlib import closing

import pytest

from catebench.runner.workers import ParallelMapper, WorkerPool


def test_results_keep_their_order_whichever_process_computes_them(tmp_path):
    def tag_with_process_id(item):
        (tmp_path / str(item)).touch()
        return 1 / item, os.getpid()

    def iter_items(first, *others):
        yield first
        while not (tmp_path / str(first)).exists():  # only a worker runs calls before the last item is produced
            threading.Event().wait(0.01)
        yield from others

    with closing(WorkerPool()) as pool, closing(ParallelMapper()) as mapper:
        assert mapper.map_items(tag_with_process_id, [10]) == [(0.1, os.getpid())]
        pool.start(1)
        mapper.adopt_workers(pool, 3, "json")
        pool.close()  # as at the end of a study's fits
        values, process_ids = zip(*mapper.map_items(tag_with_process_id, iter_items(1, 2, 4, 5)), strict=True)
        assert values == (1, 0.5, 0.25, 0.2)
        assert process_ids[0] != os.getpid()
        unpicklable = [threading.Lock() for _ in range(3)]
        assert mapper.map_items(id, unpicklable) == list(map(id, unpicklable))
        with pytest.raises(ZeroDivisionError):
            mapper.map_items(tag_with_process_id, iter_items(0))
