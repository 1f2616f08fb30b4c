"""The same as `modcap caption`."""

from _launch import launch

launch("caption")
