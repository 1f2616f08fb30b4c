"""What training minimises. An objective maps a model and a batch to named terms.

Terms with ``loss`` in their name are summed; the others are only logged.
"""
