"""Searches turn a decoder into captions."""

from modcap.search.base import Hypotheses, Search

__all__ = ["Hypotheses", "Search"]
