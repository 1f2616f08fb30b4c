"""An objective is what training minimises: it maps a model and a batch to named terms.

Terms with ``loss`` in their name are summed; the others are only logged.
"""
