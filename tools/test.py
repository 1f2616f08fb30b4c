"""The same as `modcap test`."""

from _launch import launch

launch("test")
