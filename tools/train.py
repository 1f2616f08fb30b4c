"""The same as `modcap train`."""

from _launch import launch

if __name__ == "__main__":  # A loader process that is spawned imports this file again.
    launch("train")
