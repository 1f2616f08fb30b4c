"""Runs frozen networks in int8 with ONNX Runtime. A network's graph is made once, and kept in the cache."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modcap.errors import DataError, require
from modcap.models.onnx.exporter import Trace, save_graph
from modcap.utils.cache import cache_entry, making
from modcap.utils.console import log, track
from modcap.utils.files import atomic, digest, remove

_REVISION = 1  # Raise it when the same weights and settings give another graph.


class Graph:
    """An ONNX graph on the CPU, with as many threads as torch has. It takes tensors by position, and gives a list."""

    def __init__(self, file: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # What it would log as an error, it also raises.
        # Its threads would go on spinning after a run, on the cores that torch's then need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A graph would keep working memory of its own, and one more block of it for each shape of input.
        _register_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.enable_mem_pattern = False
        try:
            self._session = onnxruntime.InferenceSession(
                file,
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=["SkipLayerNormFusion"],  # That operator is five times as slow as its parts.
            )
        except Exception as error:  # The library's exceptions have no base of their own.
            raise DataError(f"ONNX Runtime cannot open {file}: {error}. Try --precision fp32.") from error
        self.file = file
        self._names = [value.name for value in self._session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        arrays = {name: value.detach().contiguous().numpy() for name, value in zip(self._names, inputs, strict=True)}
        return list(map(torch.from_numpy, self._session.run(None, arrays)))

    def each(self, batch: Tensor) -> Tensor:
        """Run a graph that takes one image on each of a batch. One image's activations stay in the CPU's cache."""
        return torch.cat([self(image)[0] for image in batch.split(1)])

    def __deepcopy__(self, memo: Any) -> "Graph":
        return self  # It never changes.


@cache
def _register_shared_arena() -> None:
    import onnxruntime as ort

    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


def int8_graphs(
    name: str, traces: Mapping[str, Trace], weights: Any, load: Callable[[], object] | None = None
) -> dict[str, Graph]:
    """Open the int8 graph of each of a part's ``traces``, after making them if the cache has none, or damaged ones.

    Args:
        name: The part's, for the cache's folder and the progress bar.
        weights: Plain data that tells the traced networks' weights from any others.
        load: Loads those weights, if they are not loaded yet. It is called only if the graphs must be made.
    """
    require("onnx", "int8")
    shapes = {key: [own.settings, [list(x.shape) for x in own.inputs.values()]] for key, own in traces.items()}
    folder = cache_entry("graphs", f"{name}-{digest([_REVISION, weights, shapes])}")
    with suppress(DataError):
        return _open(traces, folder)
    with making(folder):
        with suppress(DataError):  # Another process may have made them while this one waited.
            return _open(traces, folder)
        reason = "The cached graphs are damaged." if folder.exists() else "This is done once."
        log(f"Converting {name} to int8. {reason}")
        if load:
            load()
        _make(traces, folder)
        return _open(traces, folder)


def _open(traces: Mapping[str, Trace], folder: Path) -> dict[str, Graph]:
    return {key: Graph(folder / f"{key}.onnx") for key in traces}


def _make(traces: Mapping[str, Trace], folder: Path) -> None:
    from modcap.models.onnx.quantize import quantize

    with atomic(folder) as partial:
        partial.mkdir()
        for key, trace in track(traces.items(), "Graphs"):
            graph = trace.to_onnx()
            quantize(graph)
            save_graph(graph, partial / f"{key}.onnx")
        for path in partial.iterdir():  # A power cut could otherwise leave weights of zeros, which would open and run.
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        remove(folder)
