"""Three seeds of best/steps/consensus on UCM-Captions, as one model."""

task = "ensemble"
dataset = dict(type="UCM")
prerequisites = {f"seed{seed}": dict(config="best/steps/consensus", randomness=dict(seed=seed)) for seed in range(3)}
model = dict(type="Ensemble", members=["@seed0", "@seed1", "@seed2"])
search = dict(type="Consensus")
