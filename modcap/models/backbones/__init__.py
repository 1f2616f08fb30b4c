"""Backbones turn images into grids or regions."""
