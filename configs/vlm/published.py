"""A published vision-language model as it is, scored on Flickr8k or on your captions: add --data FILE --images DIR.

`modcap caption hf:ORG/NAME` takes its prompt and its search from this file.
"""

_base_ = ["../_base_/vlm.py"]

task = "zero_shot"
dataset = dict(type="Flickr8k")
search = dict(type="BeamSearch", beam_size=3, length_penalty=0.5, min_length=6, one_sentence=True, no_repeat_ngram=3)
