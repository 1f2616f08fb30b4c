"""How often a step makes the host wait for a GPU. A failure lists the places."""

from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from modcap.engine.runner.runner import fit
from modcap.models.vlm.language_model import LanguageModel
from modcap.registry import DECODERS
from modcap.search.beam import BeamSearch
from modcap.search.sampling import Sampling
from modcap.structures import Visual
from modcap.text.subwords import Subwords
from modcap.utils.devices import Compute

GPU = Compute(torch.device("cuda", 0))


def test_the_count_sees_each_kind_of_wait(waits):
    x = torch.arange(4, device="cuda")
    waiting = [x.tolist, x.cpu, x.nonzero, lambda: bool(x[0]), lambda: x[x > 1], lambda: x[[1, 2]]]
    for call in [*waiting, lambda: torch.ones(2).to("cuda"), lambda: torch.tensor([1], device="cuda")]:
        with waits() as places:
            call()
        assert len(places) == 1
    with waits() as places:
        x[x] + GPU.put(torch.ones(4))
    assert places == []


def waits_of_a_search(waits, decoder, search, images):
    """Give the places where a search waits, and its number of steps."""
    visual, steps, step = Visual(torch.randn(images, 4, 32, device="cuda"), 2, 2), [], decoder.step
    decoder.step = lambda *arguments: steps.append(None) or step(*arguments)
    with waits() as places:
        search(decoder, visual)
    assert len(steps) > 3
    return places, len(steps)


@pytest.mark.parametrize("name", ["SemanticTransformer", "AttentionLSTM", "UpDown"])
@pytest.mark.parametrize(
    ("search", "options"),
    [(BeamSearch, {"beam_size": 1}), (BeamSearch, {"no_repeat_ngram": 2}), (Sampling, {"top_k": 5, "top_p": 0.9})],
)
def test_a_step_with_words_waits_only_for_its_stop_check(waits, name, search, options):
    decoder = DECODERS.build({"type": name}, dim=32, vocab_size=30, grid_dim=32).eval().to("cuda")
    places, steps = waits_of_a_search(waits, decoder, search(min_length=6, max_length=6, **options), images=2)
    assert len(places) in (steps, steps + 1), Counter(places)


@pytest.mark.parametrize(("rules", "each_step"), [({}, 1), ({"no_repeat_ngram": 1, "one_sentence": True}, 2)])
@pytest.mark.parametrize("images", [1, 4])
@pytest.mark.parametrize(("search", "rows"), [(BeamSearch, {"beam_size": 3}), (Sampling, {"n_best": 3})])
def test_a_step_with_subwords_waits_no_more_for_more_rows(waits, published, search, rows, images, rules, each_step):
    (vocabulary := Subwords(str(published("idefics3")))).fit([])
    (decoder := LanguageModel(vocabulary, str(published("idefics3")))).load_pretrained()
    built = search(min_length=2, max_length=3, vocabulary=vocabulary, **rows, **rules)
    places, steps = waits_of_a_search(waits, decoder.eval().to("cuda"), built, images)
    assert abs(len(places) - each_step * steps) <= 1, Counter(places)


def waits_of_an_update(waits, stage, tmp_path):
    """Give the places where the Runner's second update waits, with all its hooks."""
    with ExitStack() as counting:
        found = []

        class Counting(Hook):
            priority = "LOWEST"

            def after_train_iter(self, runner, **_):
                if runner.iter == 0:
                    found.append(counting.enter_context(waits()))
                else:
                    raise InterruptedError

        HOOKS.register_module(module=Counting, force=True)
        settings = stage.settings | {"custom_hooks": [{"type": "Counting"}]}
        with pytest.raises(InterruptedError):
            fit(stage.task(settings, stage.splits, GPU), "counted", tmp_path, tmp_path / "checkpoint.pt")
    return found[0]


@pytest.mark.parametrize("decoder", ["SemanticTransformer", "AttentionLSTM"])
def test_an_update_waits_to_count_its_tokens_and_to_log(waits, planned, tiny, tmp_path, decoder):
    stage = planned(tiny, {"init_from.backbone": None, "model.decoder": {"type": decoder}})
    places = waits_of_an_update(waits, stage, tmp_path)
    assert len(places) == 2, places


def test_a_lora_update_also_waits_for_its_longest_line(waits, planned, published, tmp_path):
    pytest.importorskip("peft")
    scenes = {"type": "GeneratedScenes", "num_images": 20, "size": 32}
    stage = planned("vlm/custom", {"dataset": scenes, "weights": str(published("idefics3"))})
    places = waits_of_an_update(waits, stage, tmp_path)
    assert len(places) == 3, places


@pytest.mark.parametrize("samples", [2, 5])
def test_a_self_critical_update_waits_once_for_each_sampled_step(waits, planned, tiny, tmp_path, samples):
    loss = {"type": "SelfCritical", "reward": {"type": "CiderReward"}, "samples": samples, "max_length": 6}
    stage = planned(tiny, {"init_from.backbone": None, "loss": loss, "train_cfg.val_begin": 1})
    places = waits_of_an_update(waits, stage, tmp_path)
    # Seven steps and a last stop check; the reward's images and tokens; the count of tokens; the log.
    assert len(places) == 8 + 2 + 1 + 1, Counter(places)
