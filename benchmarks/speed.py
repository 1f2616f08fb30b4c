"""modcap against its peers, on equal work and taking turns.

python benchmarks/speed.py PEER [--rows train beam ...] [--rounds 5] [--device cuda] [--precision bf16]

PEER is a checkout of ruotianluo/ImageCaptioning.pytorch with its `cider` submodule. The captions are Flickr8k's, from
MODCAP_DATA. `--precision` is modcap's alone: the peers stay in fp32.
"""

import argparse
from pathlib import Path

import torch
from speed_ours import Ours
from speed_peers import Bart, ImageCaptioning, pycocoevalcap_cider
from speed_work import IMAGES, Work
from timing import Job, best_rate, seconds
from torch.utils.flop_counter import FlopCounterMode

from modcap.cli.tables import print_comparison
from modcap.data.datasets.photographs import Flickr8k
from modcap.data.records import select_split
from modcap.utils.devices import Compute, pick_device

ROWS = {
    "train": "Transformer training step",
    "beam": "Transformer beam search",
    "lstm-train": "LSTM training step",
    "lstm-beam": "LSTM beam search",
    "self-critical": "Self-critical step",
    "cider": "CIDEr-D reward",
}


def contenders(row: str, work: Work, peer: Path, compute: Compute) -> dict[str, Job]:
    lstm = row.startswith("lstm")
    if row == "cider":
        return {"modcap": Ours(work, compute, lstm).cider(), "pycocoevalcap": pycocoevalcap_cider(work)}
    job = row.removeprefix("lstm-").replace("-", "_")
    both = {"modcap": Ours(work, compute, lstm), "ImageCaptioning.pytorch": ImageCaptioning(work, peer, lstm, job)}
    jobs = {name: getattr(system, job)() for name, system in both.items()}
    if row == "beam":
        jobs |= {"generate": Bart(work).beam(), "generate on our matrix library": Bart(work).beam_on_our_library()}
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--no-onednn", action="store_true", help="Leave modcap's products to the peers' library.")
    options = parser.parse_args()
    compute = Compute(pick_device(options.device), options.precision)
    torch.backends.mkldnn.set_flags(not options.no_onednn)
    work = Work(compute.device, select_split(Flickr8k().read(), "train", "Flickr8k"))

    table = []
    for row in options.rows:
        jobs = contenders(row, work, options.peer, compute)
        # The counter knows torch's own products only.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as arithmetic:
            if row != "self-critical":  # It cannot follow a step that decodes without gradients first.
                jobs["modcap"]()
        rate = best_rate(compute.device)
        speeds = {name: IMAGES / took for name, took in seconds(jobs, options.rounds, compute.device).items()}
        rate = (rate + best_rate(compute.device)) / 2
        ours, flops = speeds.pop("modcap"), arithmetic.get_total_flops()
        table.append(
            {
                "images a second": ROWS[row],
                "modcap": f"{ours:.1f}",
                "times as fast as": "; ".join(f"{name} {ours / speed:.2f}" for name, speed in speeds.items()),
                "of the limit": f"{ours * flops / IMAGES / rate:.0%} at {rate / 1e9:.0f} GFLOPS" if flops else "",
            }
        )
    machine = f"{compute.device}, {torch.get_num_threads()} threads"
    print_comparison(f"{compute.precision} on {machine}", table, "markdown")


if __name__ == "__main__":
    main()
