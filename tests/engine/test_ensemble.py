import json

import pytest
import torch

from modcap import Captioner, train
from modcap.models.folder import ModelFolder
from modcap.structures import Visual
from modcap.text.vocabulary import START


@pytest.fixture
def config(tiny, trained):
    return tiny.with_name("ensemble.py")


def test_an_ensemble_is_the_mean_of_its_members_and_captions_alone(cli, config, scenes, tmp_path):
    assert "Reusing pcsftr" in cli("train", config, "--work-dir", tmp_path).err
    paths = json.loads((tmp_path / "run.json").read_text())["config"]["model"]["members"]
    members, captioner = [ModelFolder(path).model() for path in paths], Captioner.load(tmp_path)
    visual, tokens = Visual(torch.randn(2, 4, members[0].backbone.dim), 2, 2), torch.tensor([[START, 5, 6]] * 2)
    expected = sum(member(visual, tokens).softmax(dim=-1) for member in members) / 2
    torch.testing.assert_close(captioner.backend.model(visual, tokens).exp(), expected)
    state = captioner.backend.model.decoder.start(visual)
    for place, token in enumerate(tokens.T):
        logits, state = captioner.backend.model.decoder.step(state, token)
        torch.testing.assert_close(logits.exp(), expected[:, place])

    said = [row["caption"] for row in json.loads((tmp_path / "predictions.json").read_text())]
    assert [caption.text for caption in captioner.caption(record.image for record in scenes.test)] == said
    assert paths[0] not in (tmp_path / "model" / "config.json").read_text()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("prerequisites.second.init_from.backbone=None", "share their backbones"),
        ("prerequisites.second.vocabulary.min_count=20", "has other words"),
        ("model.members=['@first']", "two or more"),
    ],
)
def test_members_that_do_not_fit_are_refused(cli, config, tmp_path, option, message):
    assert message in cli("train", config, "--work-dir", tmp_path, "--cfg-options", option, fails=True).err


def test_fine_tuned_models_are_an_ensemble_with_their_own_words(config, tiny, trained, scenes, tmp_path):
    (tmp_path / "a.csv").write_text("image,caption\n" + "".join(f"{r.image},a zeppelin\n" for r in scenes.train))
    members = [
        train(tiny, data=tmp_path / "a.csv", init_from=trained, work_dir=tmp_path / str(seed), options=options).model
        for seed in range(2)
        for options in [{"randomness.seed": seed, "train_cfg.max_epochs": 2}]
    ]
    run = train(config, data=tmp_path / "a.csv", options={"model.members": members}, work_dir=tmp_path / "both")
    assert Captioner.load(run.model).caption(scenes.test[0].image)[0].text == "a zeppelin"
