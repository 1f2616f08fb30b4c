"""The peers' side of speed.py, each called as its own scripts call it."""

import io
import math
import sys
from argparse import Namespace
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pycocoevalcap.cider.cider import Cider
from speed_work import BEAM, DIM, DROPOUT, HEADS, IMAGES, LAYERS, SAMPLES, STEPS, WORDS, Work
from timing import Job

from modcap.models.cpu import PackedWeights, use_fast_linear_layers


class ImageCaptioning:
    """ruotianluo/ImageCaptioning.pytorch. It decodes with its cached Transformer, which is its faster one."""

    def __init__(self, work: Work, checkout: Path, lstm: bool, job: str) -> None:
        sys.path += [str(checkout), str(checkout / "cider")]
        with redirect_stdout(io.StringIO()):  # It lists the optional packages that are missing.
            from captioning import models

        self.work = work
        self.options = Namespace(
            caption_model="updown" if lstm else "transformer",
            cached_transformer=job != "train",
            vocab_size=WORDS - 1,
            vocab={str(number): f"w{number}" for number in range(1, WORDS)},
            **dict.fromkeys(["input_encoding_size", "fc_feat_size", "att_feat_size", "att_hid_size"], DIM),
            rnn_size=DIM if lstm else 4 * DIM,
            num_layers=LAYERS,
            num_att_heads=HEADS,
            **dict.fromkeys(["dropout", "drop_prob_lm"], DROPOUT),
            max_length=STEPS,
            label_smoothing=0,
            structure_loss_type=None,
            use_ppo=0,
            sc_sample_method="greedy",
            train_sample_method="sample",
            **dict.fromkeys(["sc_beam_size", "train_beam_size", "cider_reward_weight"], 1),
            train_sample_n=SAMPLES,
            bleu_reward_weight=0,
        )
        self.model = models.setup(self.options).to(work.device)
        (self.model.logit if lstm else self.model.model.generator.proj).bias.data[0] = -30  # 0 ends a caption.
        self.inputs = work.features.mean(dim=1), work.features
        self.references = [np.array([[*words, *[0] * (STEPS - len(words))] for words in own]) for own in work.captions]

    def train(self, self_critical: bool = False) -> Job:
        from captioning.modules.loss_wrapper import LossWrapper

        wrapper, optimizer = LossWrapper(self.model, self.options), torch.optim.Adam(self.model.parameters(), 1e-6)
        labels = torch.tensor(np.pad(self.references[:IMAGES], [(0, 0), (0, 0), (1, 1)]), device=self.work.device)
        masks = (torch.arange(STEPS + 2).to(labels) < (labels > 0).sum(dim=2, keepdim=True) + 2).float()
        truths = self.references[:IMAGES], torch.arange(IMAGES)

        def job() -> None:
            optimizer.zero_grad()
            with redirect_stdout(io.StringIO()):
                loss = wrapper.train()(*self.inputs, labels, masks, None, *truths, self_critical, False, False)["loss"]
            loss.backward()
            optimizer.step()

        return job

    def self_critical(self) -> Job:
        from captioning.utils import rewards

        # Its scripts count the training split's n-grams beforehand, into a file. This counts them in memory.
        rewards.CiderD_scorer = rewards.CiderD(df="corpus")
        counter = rewards.CiderD_scorer.cider_scorer
        for own in self.references:
            counter += (None, list(map(rewards.array_to_str, own)))
        counter.document_frequency = defaultdict(float)
        counter.compute_doc_freq()
        counter.df_mode, counter.ref_len = "counted", math.log(len(self.references))
        return self.train(self_critical=True)

    def beam(self) -> Job:
        options = {"beam_size": BEAM, "sample_n": 1}
        return torch.no_grad()(lambda: self.model.eval()(*self.inputs, None, opt=options, mode="sample"))


class Bart:
    """Hugging Face's ``generate`` on a BART of the same size, whose encoder reads the features."""

    def __init__(self, work: Work) -> None:
        from transformers import BartConfig, BartForConditionalGeneration

        sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 4 * DIM}
        halves: dict[str, Any] = {f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()}
        config = BartConfig(vocab_size=WORDS, d_model=DIM, activation_function="relu", **halves)
        self.model, self.work = BartForConditionalGeneration(config).to(work.device).eval(), work

    def beam(self) -> Job:
        options = {"num_beams": BEAM, "min_new_tokens": STEPS, "max_new_tokens": STEPS}
        return lambda: self.model.generate(inputs_embeds=self.work.features, **options)

    def beam_on_our_library(self) -> Job:
        use_fast_linear_layers(self.model)
        packed, generate = PackedWeights(self.model.parameters()), self.beam()

        def job() -> None:
            with packed.in_use():
                generate()

        return job


def pycocoevalcap_cider(work: Work) -> Job:
    """One call for a batch's samples, already as text."""
    text = work.vocabulary.decode
    pairs = [(text(words), work.captions[image]) for image, own in enumerate(work.samples) for words in own]
    said = {row: [sample] for row, (sample, _) in enumerate(pairs)}
    wanted = {row: list(map(text, references)) for row, (_, references) in enumerate(pairs)}
    return lambda: Cider().compute_score(wanted, said)
