"""The model of consensus.py, then self-critical training with CIDEr-D."""

_base_ = ["../../pcsftr/rl/self_critical.py"]

prerequisites = dict(policy=dict(config="best/steps/consensus"))
search = dict(_delete_=True, type="Consensus")
