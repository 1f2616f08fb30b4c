"""This task joins trained captioners into one model folder, and trains nothing."""

from collections.abc import Mapping
from typing import Any

from modcap.data.images.rendering import Rendering
from modcap.data.records import Splits
from modcap.downloads.resources import Resource, local_file
from modcap.engine.tasks.caption import CaptionerTask
from modcap.errors import ConfigError
from modcap.models.ensemble import Ensemble, joint_architecture
from modcap.models.folder import ModelFolder, build_model
from modcap.models.pretrained import weights_digest
from modcap.registry import TASKS
from modcap.utils.arguments import check_keys
from modcap.utils.devices import Compute


@TASKS.register_module("ensemble")
class EnsembleTask(CaptionerTask):
    """Join the models in ``model.members``. The ensemble has their vocabulary, backbones and rendering."""

    trains = False
    model: Ensemble

    def __init__(self, config: dict[str, Any], splits: Splits, compute: Compute) -> None:
        super().__init__(config, splits, compute)
        members = [ModelFolder(path) for path in config["model"]["members"]]
        first = members[0]
        self.vocabulary, self.rendering = first.vocabulary(), Rendering(**first.config.get("rendering", {}))
        if config["rendering"].get("bands") not in (None, list(self.rendering.bands or [])):
            raise ConfigError(
                f"{first.path} was trained on other bands. Leave out --bands: an ensemble has its members'."
            )
        expected = _image_features(first)
        for member in members[1:]:
            if member.vocabulary().fingerprint() != self.vocabulary.fingerprint():
                raise ConfigError(f"{member.path} has other words than {first.path}. Members share their vocabulary.")
            if _image_features(member) != expected:
                raise ConfigError(f"{member.path} sees images otherwise. Members share their backbones and rendering.")

        self.stored = {
            "model": config["model"] | joint_architecture([member.architecture() for member in members]),
            "search": self.search,
            "rendering": first.config.get("rendering", {}),
            "commits": first.commits(),
        }
        self.model = build_model(self.stored["model"], self.vocabulary)
        for name, backbone in self.model.named_backbones().items():
            first.load_into(backbone, name)
        for member, (encoder, decoder) in zip(members, self.model.decoder.members, strict=True):
            member.load_into(encoder, "encoder")
            member.load_into(decoder, "decoder")

    @classmethod
    def check(cls, config: Mapping[str, Any]) -> list[Resource]:
        files = super().check(config)
        check_keys(config["model"], ["type", "members"], "model")
        if not isinstance(members := config["model"].get("members"), list | tuple) or len(members) < 2:
            raise ConfigError("model.members: expected a list of two or more prerequisites or model folders.")
        return files + [local_file(member) for member in members if isinstance(member, str)]


def _image_features(member: ModelFolder) -> list[object]:
    """List what decides the features that a member gets of an image: its rendering and its backbones."""
    backbones = [(backbone.image_size, weights_digest(backbone)) for backbone in member.model().backbones()]
    return [member.config.get("rendering", {}), backbones]
