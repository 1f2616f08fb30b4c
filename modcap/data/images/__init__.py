"""Reads image files of every kind, and renders them as the RGB pictures that models see."""
