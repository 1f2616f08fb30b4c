"""Results on standard output."""

import ast
import inspect
import json
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from modcap.arguments import parameters
from modcap.metrics.scorers import display_name
from modcap.plugins import origin
from modcap.registry import Registry

# A part gets these from the model around it, not from its config.
_SUPPLIED = {"dim", "vocab_size", "grid_dim", "region_dim", "vocabulary", "records"}


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, ensure_ascii=False))


def print_table(table: Table) -> None:
    """At the table's full width: a narrow terminal must not cut a number short."""
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def print_scores(rows: Mapping[str, Mapping[str, float]]) -> None:
    """A column for each score of the first row, x 100."""
    names = list(next(iter(rows.values())))
    table = Table("x 100", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in names:
        table.add_column(display_name(name), justify="right")
    for label, scores in rows.items():
        table.add_row(label, *(f"{100 * scores[name]:.1f}" if name in scores else "" for name in names))
    print_table(table)


def print_parts(registry: Registry) -> None:
    print(f"{registry.name}:")
    for name, part in sorted(registry.parts().items()):
        arguments = [
            key if parameter.default is parameter.empty else f"{key}={parameter.default!r}"
            for key, parameter in parameters(part).items()
            if key not in _SUPPLIED or (registry.name == "models" and key == "dim")
        ]
        print(f"  {name}({', '.join(arguments)})  [{origin(part)}]\n      {_summary(part.__doc__)}")
    print()


def print_configs() -> None:
    from modcap.engine.config import CONFIGS, shipped_configs

    print("configs:")
    for name in shipped_configs():
        print(f"  {name:<28}{_summary(ast.get_docstring(ast.parse((CONFIGS / f'{name}.py').read_bytes())))}")


def _summary(docstring: str | None) -> str:
    return " ".join(inspect.cleandoc(docstring or "").partition("\n\n")[0].split())
