"""Turns text into tokens: the scorer's tokeniser, the vocabularies, and CIDEr-D on numbered words."""

from modcap.text.vocabulary import Vocabulary

__all__ = ["Vocabulary"]
