"""Captioning new images with a trained model."""
