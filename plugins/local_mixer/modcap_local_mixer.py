"""An encoder block that looks at each position's neighbours."""

from torch import Tensor, nn

from modcap.registry import ENCODER_BLOCKS


@ENCODER_BLOCKS.register_module()
class LocalMixer(nn.Module):
    """Gate each position by a depthwise convolution over its neighbours."""

    def __init__(self, dim: int, kernel_size: int = 3) -> None:
        super().__init__()
        if kernel_size % 2 == 0:
            raise ValueError("kernel_size must be odd.")
        self.mix = nn.Conv2d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        """``x`` and the result are ``(batch, positions, dim)``."""
        image = x.mT.unflatten(2, (height, width))
        gate = self.mix(image).flatten(2).mT.sigmoid()
        return self.out(gate * x)
