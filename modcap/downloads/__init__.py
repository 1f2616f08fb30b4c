"""Fetches the files that a run needs: datasets, checkpoints and models on the Hugging Face Hub."""

from modcap.downloads.resources import Download, HubFile, Resource, fetch_all, model_files

__all__ = ["Download", "HubFile", "Resource", "fetch_all", "model_files"]
