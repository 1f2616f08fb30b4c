"""A2C with the learned cosine reward. A config adds its dataset and ``prerequisites.policy``, whose model it takes."""

prerequisites = dict(
    reward=dict(config="_stages_/reward", policy="@policy"),
    value=dict(config="_stages_/value", policy="@policy", reward="${loss.reward}", discount="${loss.discount}"),
)
init_from = dict(model="@policy")
loss = dict(type="A2C", reward=dict(type="CosineReward", network="@reward"), critic="@value", discount=1.0)
search = dict(type="BeamSearch", beam_size=3, max_length=20)

optim_wrapper = dict(
    optimizer=dict(type="Adam", lr=1e-4, fused=True),
    paramwise_cfg=dict(custom_keys={"objective.critic": dict(lr_mult=10, clip_group="critic")}),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=20),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
