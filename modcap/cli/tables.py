"""Prints results on standard output: as text, as JSON, or as LaTeX that needs no package but booktabs."""

import ast
import codecs
import inspect
import json
import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from modcap.errors import summarize
from modcap.utils.arguments import parameters
from modcap.utils.console import printable
from modcap.utils.plugins import origin

if TYPE_CHECKING:
    from modcap.cleaning import CacheReport

_LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # A row's end and a rule would take these as the start of an option, and the last two make ligatures.
    **{sign: f"{{{sign}}}" for sign in "[]*!?"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    **{"ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}", "œ": r"\oe{}", "Œ": r"\OE{}"},
    **{"ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}"},
}
# Unicode's combining accents, and the commands of those that the default fonts have.
_LATEX_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_MINUS = re.compile(r"(?<![\w.])-(?=\d)")


def print_json(value: Any) -> None:
    is_unicode = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
    print(json.dumps(value, indent=1, ensure_ascii=not is_unicode))


def _print_table(table: Table) -> None:
    """Print a table at its full width, as a narrow terminal must not cut a number short."""
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def print_scores(rows: Mapping[str, Mapping[str, float]], notes: Sequence[str] = ()) -> None:
    """Print a column for each score of the first row, x 100, and the ``notes`` below."""
    from modcap.metrics.scorers import display_name

    names = list(next(iter(rows.values())))
    table = Table("x 100", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in names:
        table.add_column(display_name(name), justify="right")
    for label, scores in rows.items():
        table.add_row(label, *(f"{100 * scores[name]:.1f}" if name in scores else "" for name in names))
    _print_table(table)
    for note in notes:
        print(note)


def print_comparison(title: str, rows: Sequence[Mapping[str, str]], form: str) -> None:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    if form == "markdown":
        header, *body = ("| " + " | ".join(map(_as_markdown, line)) + " |" for line in lines)
        rule = "|---" + "|---:" * (len(lines[0]) - 1) + "|"
        print(f"**{_as_markdown(title)}**", "", header, rule, *body, "", sep="\n")
    elif form == "latex":
        print(booktabs(title, lines), end="\n\n")
    else:
        columns = (Column(name, justify="right" if place else "left") for place, name in enumerate(lines[0]))
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, title=title, title_justify="left")
        for line in lines[1:]:
            table.add_row(*line)
        _print_table(table)


def _as_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", text)


def print_audit(audit: Mapping[str, Any]) -> None:
    for name, value in audit.items():
        label = name.replace("_", " ")
        if name == "problems" and value:
            print("problems:")
            for kind, cases in value.items():
                print(f"  {kind} ({len(cases)}): {summarize(cases, 5, '; ')}")
        elif name == "share_found_in_training":
            shares = [f"{split} {100 * share:.1f} %" for split, share in value.items()]
            print(f"captions found in training: {summarize(shares) or 'unknown'}")
        elif isinstance(value, dict):
            print(f"{label}: {summarize([f'{key} {item}' for key, item in value.items()], 8, '; ') or 'none'}")
        elif isinstance(value, list):
            print(f"{label}: {summarize([' = '.join(same) for same in value], 3, '; ') or 'none'}")
        elif isinstance(value, bool):
            print(f"{label}: {'yes' if value else 'no: pass --images'}")
        else:
            print(f"{label}: {value}")


def print_parts(registry: Any) -> None:
    print(f"{registry.name}:")
    for name, part in sorted(registry.parts().items()):
        arguments = [
            key if parameter.default is parameter.empty else f"{key}={parameter.default!r}"
            for key, parameter in parameters(part).items()
            if key not in registry.supplied
        ]
        print(f"  {name}({', '.join(arguments)})  [{origin(part)}]\n      {_summary(part.__doc__)}")
    print()


def print_configs() -> None:
    from modcap.config.load import CONFIGS, shipped_configs

    print("configs:")
    names = shipped_configs()
    width = max(map(len, names)) + 2
    for name in names:
        module = ast.parse((CONFIGS / f"{name}.py").read_bytes())
        print(f"  {name:<{width}}{_summary(ast.get_docstring(module))}")


def print_pretrained() -> None:
    from modcap.config.load import read_shipped
    from modcap.inference.backends.loading import SHORT_NAMES

    print("pretrained:")
    for name, (summary, options, config) in SHORT_NAMES.items():
        print(f"  {name}  [hf:{read_shipped(config, options)['weights']}]\n      {summary}")


def print_cache(report: "CacheReport", was_cleaned: bool) -> None:
    print(f"{report.folder}\n\n{'':<10}{'needed':>12}{'removed' if was_cleaned else 'not needed':>12}")
    for kind in report.needed:
        print(f"{kind:<10}{decimal(report.needed[kind]):>12}{decimal(report.unneeded[kind]):>12}")
    if report.unfinished_runs:
        print("\nUnfinished runs:", *report.unfinished_runs, sep="\n  ")
    if not was_cleaned and (unneeded := sum(report.unneeded.values())):
        print(f"\nTo free {decimal(unneeded)}, run: modcap cache --clean")


def _summary(docstring: str | None) -> str:
    return " ".join(inspect.cleandoc(docstring or "").partition("\n\n")[0].split())


def booktabs(title: str, lines: Sequence[Sequence[str]]) -> str:
    """Give a LaTeX table. The first of the ``lines`` is the header, and each other is a name followed by numbers."""
    header, *body = (
        " & ".join([_as_latex(name), *(_MINUS.sub("$-$", _as_latex(cell)) for cell in cells)]) + r" \\"
        for name, *cells in lines
    )
    comments = [f"% {printable(title)}", r"% Needs \usepackage{booktabs}"]
    begin = rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}"
    return "\n".join([*comments, begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def _as_latex(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"([-`'])(?=\1)", r"\1{}", escaped)  # Two of these would become one dash or quotation mark.


def _latex_character(character: str) -> str:
    """Spell a character for pdfLaTeX. One that it cannot set, and would stop at, is given by its number."""
    if character in _LATEX_SIGNS or character.isascii():
        return _LATEX_SIGNS.get(character, character)
    match list(unicodedata.normalize("NFD", character)):
        case [letter, accent] if letter.isascii() and letter.isalpha() and accent in _LATEX_ACCENTS:
            return f"\\{_LATEX_ACCENTS[accent]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"
