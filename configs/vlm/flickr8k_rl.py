"""SmolVLM tuned on Flickr8k, then self-critical training of new adapters with CIDEr-D."""

_base_ = ["../_base_/reinforce.py"]

weights = "HuggingFaceTB/SmolVLM-256M-Instruct"

dataset = dict(type="Flickr8k")
prerequisites = dict(policy=dict(config="vlm/flickr8k", weights="${weights}"))
lora = dict(rank=16)
loss = dict(_delete_=True, type="SelfCritical", reward=dict(type="CiderReward"), temperature=0.5, max_length=20)
search = dict(length_penalty=0.7, no_repeat_ngram=3, max_length=None)

train_dataloader = dict(batch_size=4)
train_cfg = dict(max_epochs=1)
