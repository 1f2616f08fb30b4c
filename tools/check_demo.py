"""Caption the held-out scenes of a demo run, and count how many captions are true.

python tools/check_demo.py runs/demo
"""

import sys
from collections import Counter
from pathlib import Path

from modcap import Captioner
from modcap.data.audit import read_splits
from modcap.data.datasets.generated import facts
from modcap.engine.run_folder import RunFolder
from modcap.metrics.scorers import Scorer
from modcap.registry import DATASETS


def main(folder: str) -> None:
    run = RunFolder(Path(folder))
    splits = read_splits(DATASETS.build(run.read()["config"]["dataset"]))
    held_out = splits["test"]
    captions = [caption.text for caption in Captioner.load(run.model).caption(r.image for r in held_out)]
    for record, caption in zip(held_out[:5], captions, strict=False):
        print(f"{record.image}\t{caption}")

    # A model that is shown no image gives every image one caption. The likeliest is the commonest.
    commonest = Counter(caption for record in splits["train"] for caption in record.captions).most_common(1)[0][0]
    print(f"\nOf {len(held_out)} held-out scenes, those with count, colour, object and ground all right:")
    for name, said in (("this model", captions), ("with no image", [commonest] * len(held_out))):
        right = sum(facts(caption) == facts(r.captions[0]) for caption, r in zip(said, held_out, strict=True))
        cider = Scorer("CIDEr")(said, [record.captions for record in held_out])["CIDEr"]
        print(f"  {name:<15}{right:>4}   (CIDEr {100 * cider:.1f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
