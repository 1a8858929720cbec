"""Timing contenders in turns, in one process, for the benchmarks here."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from edge_rec.core.machine import default_threads, describe
from edge_rec.runtime.bindings.ggml import F32, array_at, ggml, new_context
from edge_rec.runtime.engines.ggml_graph import GraphShape
from edge_rec.runtime.search.searcher import Searcher

History = Sequence[str]
Contender = Callable[[History], object]
Paths = dict[tuple[int, ...], float]
"""A top list: each path's tokens, and its score."""

_SCORE = 2e-3
_SWAP = 1e-4
"""Kernels round differently with the batch's shape, so scores this close may change places."""


def top_paths(searcher: Searcher, history: History) -> Paths:
    catalog = searcher.prompter.catalog
    found = searcher.rank(history).items
    return {tuple(catalog.paths[catalog.number_of[item.id]]): item.score for item in found}


def check_alike(
    what: str, histories: Sequence[History], *rankers: Callable[[History], Paths]
) -> None:
    for history in histories:
        first, *others = (rank(history) for rank in rankers)
        for other in others:
            pairs = list(zip(first, other, strict=False))
            limits = (_SCORE if a == b else _SWAP for a, b in pairs)
            alike = (
                abs(first[a] - other[b]) <= at for (a, b), at in zip(pairs, limits, strict=True)
            )
            # Items that share a path leave fewer than 10 paths, but never as few as this.
            if len(pairs) < 5 or not all(alike):
                raise SystemExit(f"At f32, the lists differ for {what}:\n{first}\n{other}")
    print(f"At f32, the same lists for {what}.")


def in_turns(
    contenders: Mapping[str, Contender], histories: Sequence[History], rounds: int, threads: int = 0
) -> dict[str, list[float]]:
    """Each contender's mean seconds a request, in each round, after a warm-up.

    The rounds share the histories out among them, so that no request has been seen before.
    """
    seconds = {name: [0.0] * rounds for name in contenders}
    warm_up, *timed = histories
    for contender in contenders.values():
        contender(warm_up)
    for turn in range(rounds):
        for history in (share := timed[turn::rounds]):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                began = time.perf_counter()
                contenders[name](history)
                seconds[name][turn] += (time.perf_counter() - began) / len(share)
    threads = threads or default_threads()
    print(f"{describe()['cpu']}, {threads} threads, {len(timed)} users, {rounds} rounds")
    return seconds


def print_ratio(seconds: Mapping[str, list[float]], name: str, against: str) -> None:
    ratios = [a / b for a, b in zip(seconds[against], seconds[name], strict=True)]
    print(
        f"{name:42} {1000 * median(seconds[name]):9.1f} ms {median(ratios):6.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}) as fast as {against}",
        flush=True,
    )


def share_outside_ggml(searcher: Searcher, histories: Sequence[History]) -> float:
    g, inside = ggml(), list[float]()
    compute = g.backend_graph_compute

    def timed(*arguments: int) -> int:
        began = time.perf_counter()
        status = compute(*arguments)
        inside.append(time.perf_counter() - began)
        return status

    g.backend_graph_compute, began = timed, time.perf_counter()
    for history in histories:
        searcher.rank(history)
    g.backend_graph_compute = compute
    return 1 - sum(inside) / (time.perf_counter() - began)


def matmuls_alone(searcher: Searcher, histories: Sequence[History]) -> Contender:
    """The floor: each request's products with the weights, and nothing between them."""
    engine: Any = searcher.engine
    build, shapes = engine._graph, {tuple(history): list[GraphShape]() for history in histories}
    for history, noted in shapes.items():
        engine._graph = lambda shape, noted=noted: noted.append(shape) or build(shape)
        searcher.rank(history)
    del engine._graph
    engine._forget_graphs()  # A real request may have to build its own.
    graphs = {shape: _matmuls(engine, shape) for noted in shapes.values() for shape in noted}
    compute = ggml().backend_graph_compute
    return lambda history: [compute(engine._backend, graphs[s]) for s in shapes[tuple(history)]]


def _matmuls(engine: Any, shape: GraphShape) -> int:
    g, tensors = ggml(), engine.weights.tensors
    nodes = 2 * len(tensors)
    context = new_context(nodes, g.graph_overhead_custom(nodes, False))
    graph, inputs = g.new_graph_custom(context, nodes, False), dict[tuple[int, int], int]()
    last = f"blk.{engine._layout.blocks - 1}"
    for name, weights in tensors.items():
        if g.nrows(weights) > 1 and name != "token_embd.weight":
            for_outputs = name.startswith(("output", f"{last}.ffn", f"{last}.attn_output"))
            size = g.nelements(weights) // g.nrows(weights), shape[2 if for_outputs else 0]
            if size not in inputs:
                inputs[size] = g.new_tensor_2d(context, F32, *size)
                g.set_input(inputs[size])
                g.set_output(inputs[size])  # So that nothing overwrites it.
            g.build_forward_expand(graph, g.mul_mat(context, weights, inputs[size]))
    g.gallocr_alloc_graph(g.gallocr_new(g.backend_cpu_buffer_type()), graph)
    for size, tensor in inputs.items():
        array_at(g.get_data(tensor), np.float32, *size)[:] = np.random.default_rng(0).normal(
            size=size
        )
    return graph
