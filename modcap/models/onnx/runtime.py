"""Runs frozen networks in int8 with ONNX Runtime. A network's graph is made once, and kept in the cache."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modcap.errors import DataError, require
from modcap.models.onnx.exporter import Trace, save_graph
from modcap.utils.cache import cache_entry, making
from modcap.utils.console import log, track
from modcap.utils.files import atomic, digest

_REVISION = 1  # Raise it when the same weights and settings give another graph.


class Graph:
    """An ONNX graph on the CPU, with as many threads as torch has. It takes tensors by position, and gives a list."""

    def __init__(self, file: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        # Its threads would go on spinning after a run, on the cores that torch's then need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                file,
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=["SkipLayerNormFusion"],  # That operator is five times as slow as its parts.
            )
        except Exception as error:  # The library's exceptions have no base of their own.
            raise DataError(f"ONNX Runtime cannot open {file}: {error}. Delete its folder, and run again.") from error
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


def int8_graphs(
    name: str, traces: Mapping[str, Trace], weights: Any, load: Callable[[], object] | None = None
) -> dict[str, Graph]:
    """Open the int8 graph of each of a part's ``traces``, after making them if the cache has none.

    Args:
        name: The part's, for the cache's folder and the progress bar.
        weights: Plain data that tells the traced networks' weights from any others.
        load: Loads those weights, if they are not loaded yet. It is called only if the graphs must be made.
    """
    require("onnx", "int8")
    shapes = {key: [own.settings, [list(x.shape) for x in own.inputs.values()]] for key, own in traces.items()}
    folder = cache_entry("graphs", f"{name}-{digest([_REVISION, weights, shapes])}")
    if not folder.exists():
        with making(folder):
            if not folder.exists():  # Another process may have made it while this one waited.
                log(f"Converting {name} to int8. This is done once.")
                if load:
                    load()
                _make(traces, folder)
    return {key: Graph(folder / f"{key}.onnx") for key in traces}


def _make(traces: Mapping[str, Trace], folder: Path) -> None:
    from modcap.models.onnx.quantize import quantize

    with atomic(folder) as partial:
        partial.mkdir()
        for key, trace in track(traces.items(), "Graphs"):
            graph = trace.to_onnx()
            quantize(graph)
            save_graph(graph, partial / f"{key}.onnx")
