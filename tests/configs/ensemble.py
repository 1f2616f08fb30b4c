"""The shrunk demo, and the same with another decoder."""

task = "ensemble"
dataset = dict(type="GeneratedScenes", num_images=61, size=64)
prerequisites = dict(
    first=dict(config="pcsftr.py"), second=dict(config="pcsftr.py", model=dict(decoder=dict(type="AttentionLSTM")))
)
model = dict(type="Ensemble", members=["@first", "@second"])
search = dict(type="Consensus", candidates=4, max_length=12)
metrics = ["CIDEr"]
