"""The same as `modcap train`."""

from _launch import launch

launch("train")
