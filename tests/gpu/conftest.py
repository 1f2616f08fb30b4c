"""A fake GPU, on which whole runs can be tried, and a count of the host's waits for it or for a real one."""

import warnings
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path
from traceback import extract_stack

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modcap.utils.nested import walk

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# These hand a value to the host, or have a result whose shape depends on values.
READS = {"item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
READS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms"}
# These take a second tensor from any device.
ACROSS = {"_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}


def tensors(value):
    return [item for item in walk(value) if isinstance(item, Tensor)]


def is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class FakeGPU(TorchFunctionMode):
    """Tensors that say that they are on ``cuda:0``, and keep CUDA's rules, while the CPU holds their values.

    torch's own fake tensors have no values, so they stop at a search's first check for its end.

    Attributes:
        waits: The place of each call at which the host would have waited for a GPU.
    """

    def __init__(self):
        super().__init__()
        self.waits, self._storages = [], weakref.WeakSet()

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def _placed(self, result, on_gpu=True):
        if on_gpu:
            self._storages.update(tensor.untyped_storage() for tensor in tensors(result))
        return result

    def _wait(self):
        caller = next(frame for frame in extract_stack()[::-1] if frame.filename != __file__)
        self.waits.append(f"{Path(caller.filename).name}:{caller.lineno}")

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        if name in ("device", "_parse_to"):
            return function(*arguments, **options)
        if name in ("__get__", "__set__"):
            return self._attribute(function, *arguments)
        if name in ("to", "cpu", "type_as"):
            return self._move(name, *arguments, **options)
        if name == "__deepcopy__":
            return self._placed(function(*arguments), self.holds(arguments[0]))
        if name == "pin_memory":
            assert not self.holds(arguments[0]), "Only a tensor on the CPU can be pinned."
            return arguments[0]

        inputs = tensors([arguments, options])
        on_gpu = any(map(self.holds, inputs))
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(*arguments)
        elif name == "copy_":
            on_gpu = self.holds(arguments[0])
            if on_gpu != self.holds(arguments[1]):
                self._wait()
        elif on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        elif on_gpu and name not in ACROSS and any(x.ndim and not self.holds(x) for x in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")
        elif on_gpu and (name in READS or (name, len(arguments)) == ("where", 1)):
            self._wait()
        if options.get("device") is not None:
            on_gpu = is_gpu(options["device"])
            options["device"] = CPU if on_gpu else options["device"]
        if on_gpu and name in ("tensor", "as_tensor", "new_tensor"):
            self._wait()
        return self._placed(function(*arguments, **options), on_gpu)

    def _attribute(self, accessor, tensor, *value):
        name, result = getattr(accessor.__self__, "__name__", ""), accessor(tensor, *value)
        if value or not self.holds(tensor):
            return result
        return {"device": CUDA, "is_cpu": False}[name] if name in ("device", "is_cpu") else self._placed(result)

    def _move(self, name, tensor, *arguments, copy=False, **options):
        was_on_gpu = self.holds(tensor)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        if arguments and isinstance(arguments[0], Tensor):
            on_gpu = self.holds(arguments[0])
        else:
            on_gpu = name != "cpu" and (was_on_gpu if device is None else is_gpu(device))
        if on_gpu != was_on_gpu and not (on_gpu and non_blocking):
            self._wait()
        copy = copy or on_gpu != was_on_gpu
        moved = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return self._placed(moved, on_gpu)

    def _check_indexing(self, tensor, index, *value):
        parts = index if isinstance(index, tuple) else (index,)
        indices = [part for part in parts if isinstance(part, Tensor | list)]
        if not self.holds(tensor):
            if any(part.ndim and self.holds(part) for part in tensors(indices)):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor.")
            return
        for part in indices:  # One on the host is copied over, a mask is counted, and a single number is read.
            if isinstance(part, list) or not self.holds(part) or part.dtype == torch.bool or not part.ndim:
                self._wait()
        if value and (not self.holds(value[0]) if isinstance(value[0], Tensor) else indices):
            self._wait()


@pytest.fixture
def fake_gpu(monkeypatch):
    """Makes "cuda" the fake GPU. Its 16 bits are those of the CPU's autocast."""
    autocast, scaler = torch.autocast, torch.amp.GradScaler
    monkeypatch.setattr(torch, "autocast", lambda device_type, *given, **named: autocast("cpu", *given, **named))
    monkeypatch.setattr("modcap.engine.runner.runner.GradScaler", lambda _, enabled: scaler("cpu", enabled=enabled))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a fake GPU")
    gpu, group = FakeGPU(), torch._C._group_tensors_by_device_and_dtype

    def grouped(*arguments):
        """Gradient clipping asks C++ for the tensors' device, where the fake has no say."""
        found = group(*arguments).items()
        return {(CUDA if gpu.holds(own[0][0][0]) else device, dtype): own for (device, dtype), own in found}

    monkeypatch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)
    with gpu, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'pin_memory' argument is set")
        yield gpu


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    """Runs a test on the fake GPU, which it gives, and again on a real one."""
    return request.getfixturevalue("fake_gpu") if request.param == "fake" else None


@pytest.fixture
def waits(gpu):
    """Gives a context that lists the places where the host waits for the GPU."""

    @contextmanager
    def on_the_fake():
        gpu.waits = []
        yield gpu.waits
        gpu.waits = []

    @contextmanager
    def on_the_real():
        places = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield places
            finally:
                torch.cuda.set_sync_debug_mode("default")
        own = (each for each in caught if "called a synchronizing" in str(each.message))
        places += [f"{Path(each.filename).name}:{each.lineno}" for each in own]

    return on_the_fake if gpu else on_the_real
