"""The number of threads follows the load. Its effect on speed is a benchmark's to show."""

from types import SimpleNamespace

import pytest

from edge_rec.runtime import threads
from tests.support.oracles import ENGINES, serve


@pytest.mark.parametrize(("others", "idle"), [(0.1, 4), (0.7, 3), (2.0, 2), (4.0, 1)])
def test_only_other_programs_time_takes_a_thread_away(monkeypatch, others, idle):
    now = SimpleNamespace(seconds=0.0)

    def cpu_times(percpu):  # Our own process runs on two cores. The fifth core is not ours.
        ours = SimpleNamespace(user=now.seconds * (others + 2) / 4, nice=0, system=0)
        return [ours] * 4 + [SimpleNamespace(user=now.seconds, nice=0, system=0)]

    clock = SimpleNamespace(monotonic=lambda: now.seconds, process_time=lambda: 2 * now.seconds)
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(threads, "usable_cores", lambda: {0, 1, 2, 3})
    cores = threads.IdleCores()
    assert cores.count() == 4
    now.seconds = 1.0
    assert cores.count() == idle


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_gives_the_same_list_on_fewer_threads(codes_gguf, engine):
    with serve(codes_gguf, engine, threads=2, beams=3, k=3) as searcher:
        lists = []
        for count in (2, 1):
            searcher.engine.use_threads(count)
            lists.append([item.id for item in searcher.rank(["3"]).items])
    assert lists[0] == lists[1]
