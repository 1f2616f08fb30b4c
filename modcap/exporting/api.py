"""``modcap.export``, which writes a model as a folder that runs without modcap."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Literal

from modcap.errors import ConfigError, ExportError, require, suggest
from modcap.inference.call import as_literal
from modcap.inference.captioner import Captioner
from modcap.utils.overwriting import check_may_fill, output_folder

# Each format's module, which has its `FILES` and `write`, and the extra that it needs. Both modules import torch.
_FORMATS = {"onnx": ("modcap.exporting.onnx_folder", "onnx"), "transformers": ("modcap.exporting.hugging_face", "hf")}


def export(
    model: str | Path,
    *,
    output: str | Path,
    format: Literal["onnx", "transformers"] = "onnx",
    precision: Literal["fp32", "int8"] | None = None,
    prompt: str | None = None,
    overwrite: bool = False,
    plugins: Sequence[str | Path] = (),
) -> Path:
    """Write a model as a folder that runs without modcap, and give that folder.

    Args:
        model: A run's ``model/`` or the run's folder, a short name such as ``"general"``, or ``"hf:ORG/NAME"``.
        output: The folder to write. Files of other names in it are left alone.
        format: ``onnx`` runs without torch, by the folder's own ``caption.py``. ``transformers`` is that library's
            standard folder, for a vision-language model.
        precision: int8 makes an ONNX export's pretrained Transformers smaller and faster. By default, the precision in
            which the model captions on a CPU. A transformers folder is always in fp32.
        prompt: Ask a pretrained language model this, in place of its own prompt.
        overwrite: Replace files of the export's names even if they were edited, or modcap did not write them.
        plugins: The one-file plugins that the model was trained with.

    Raises:
        ModcapError: The folder may not be written, or the model cannot be exported. The message says why.
    """
    from modcap.inference.backends.model import ModelBackend
    from modcap.models.vlm.language_model import LanguageModel
    from modcap.search.options import with_options

    if format not in _FORMATS:
        raise ConfigError(f'there is no format "{format}". {suggest(format, _FORMATS)}')
    if precision not in (None, "fp32", "int8") or (format, precision) == ("transformers", "int8"):
        raise ConfigError(f'an export is in fp32, or for ONNX also in int8. Leave out the precision "{precision}".')
    if prompt is not None and as_literal(prompt) != prompt:
        raise ConfigError("an export asks the same of every file. Leave {name} and {folder} out of the prompt.")
    precision = "fp32" if format == "transformers" else precision
    module, extra = _FORMATS[format]
    require(extra, f"--format {format}")
    exporter, output = import_module(module), Path(output).expanduser()
    check_may_fill(output, exporter.FILES, "--output", overwrite)
    backend = Captioner.load(model, device="cpu", precision=precision, plugins=plugins).backend
    if not isinstance(backend, ModelBackend):
        raise ExportError(f"{model} has no network of its own to export. Name a model folder, or a pretrained model.")
    if prompt is not None:
        if not isinstance(decoder := backend.model.decoder, LanguageModel):
            raise ConfigError("this model takes no prompt, as it has no pretrained language model. Leave --prompt out.")
        backend.model.decoder = decoder.with_prompt(prompt)
        backend.search = with_options(backend.search, {"prompt": prompt})
    with output_folder(output, exporter.FILES) as partial:
        exporter.write(backend, partial)
    return output
