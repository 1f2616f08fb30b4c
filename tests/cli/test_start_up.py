"""Commands leave alone the slow libraries that they do not need."""

import json
import subprocess
import sys


def imported_by(*arguments, before=""):
    code = f"import sys; {before}from modcap.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=True)
    return set(ran.stdout.splitlines()[-1].split())


def test_captioning_imports_nothing_for_training_or_drawing(trained, scenes):
    modules = imported_by("caption", trained, scenes.test[0].image, "--device", "cpu")
    assert "timm" in modules
    assert modules & {"mmdet", "matplotlib", "mmengine.runner", "modcap.engine.train"} == set()


def test_scoring_words_needs_no_torch(tmp_path):
    (tmp_path / "said.json").write_text(json.dumps({"a.jpg": "a boat", "b.jpg": "two planes"}))
    (tmp_path / "wanted.json").write_text(json.dumps({"a.jpg": "a red boat", "b.jpg": "planes"}))
    without_plugins = "import modcap.utils.plugins as plugins; plugins.GROUP = 'none'; "  # They may import it.
    files = tmp_path / "said.json", tmp_path / "wanted.json"
    modules = imported_by("evaluate", *files, "--metrics", "BLEU", "ROUGE_L", "CIDEr", before=without_plugins)
    assert "modcap.text.cider" in modules
    assert "torch" not in modules
