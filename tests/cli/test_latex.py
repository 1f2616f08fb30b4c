import shutil
import string
import subprocess

import pytest

from modcap.cli.tables import booktabs

NAMES = ["[a]", "*b", string.punctuation, r"\input{x} ^^M", "two\n\nlines", "Größe çà þ 港 😀", "a--b !` ''"]
TABLE = booktabs("A title\n\\stop", [["run", "BLEU-4 %"], *([name, "-1.0 (-2.5 to +0.5) ± 1"] for name in NAMES)])


def test_names_stay_text_and_numbers_get_a_minus_sign():
    lines = TABLE.splitlines()
    assert lines[0] == r"% A title\n\stop"
    assert lines[2:6] == [r"\begin{tabular}{lr}", r"\toprule", r"run & BLEU-4 \% \\", r"\midrule"]
    assert lines[6] == r"{[}a{]} & $-$1.0 ($-$2.5 to +0.5) $\pm$ 1 \\"
    assert lines[9].startswith(r"\textbackslash{}input\{x\} ")
    assert lines[11].startswith(r"Gr\"{o}\ss{}e \c{c}\`{a} {[}U+00FE{]} {[}U+6E2F{]} ")
    assert lines[-2:] == [r"\bottomrule", r"\end{tabular}"]


def test_the_table_compiles(tmp_path):
    if not shutil.which("pdflatex") or subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs pdflatex with booktabs")
    every_letter = booktabs("", [["run", "n"], *([chr(code), "1"] for code in range(0x250))])
    (tmp_path / "table.tex").write_text(f"{TABLE}\n\n{every_letter}", encoding="ascii")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "paper.pdf").read_bytes().startswith(b"%PDF")
