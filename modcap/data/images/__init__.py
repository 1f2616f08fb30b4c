"""Reading image files of every kind, and rendering them as the RGB pictures that models see."""
