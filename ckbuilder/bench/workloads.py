"""Real models with random weights, for what only a fresh process shows: new sizes, the first step and peak memory."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

STREAM_CALLS = 40


class Workload(NamedTuple):
    model: nn.Module
    """What is converted."""
    step: Callable[..., Tensor]
    sizes: Sequence[Any] | None = None
    """A stream's step takes each of these in turn. Any other step takes nothing."""


Factory: TypeAlias = Callable[[], Workload]
"""Makes a workload on the default device."""


def _stream(model: nn.Module, step: Callable[[Any], Tensor], sizes: Iterable[Any]) -> Workload:
    return Workload(model.half().eval(), torch.no_grad()(step), random.Random(0).sample(list(sizes), STREAM_CALLS))


def hifigan_stream() -> Workload:
    """A vocoder in fp16, on utterances of 100 to 999 frames."""
    transformers, device = import_module("transformers"), torch.get_default_device()
    config = transformers.SpeechT5HifiGanConfig(upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4])
    vocoder = transformers.SpeechT5HifiGan(config)

    def speak(frames: int) -> Any:
        return vocoder(torch.randn(1, frames, config.model_in_dim, dtype=torch.half, device=device))

    return _stream(vocoder, speak, range(100, 1000))


def detection_stream() -> Workload:
    """ResNet-50 with a feature pyramid in fp16, channels last, on pairs of images from 480 x 640 to 800 x 1344."""
    backbones, device = import_module("torchvision.models.detection.backbone_utils"), torch.get_default_device()
    pyramid = backbones.resnet_fpn_backbone(backbone_name="resnet50", weights=None)

    def detect(size: tuple[int, int]) -> Any:
        return pyramid(torch.randn(2, *size, 3, dtype=torch.half, device=device).movedim(3, 1))["0"]

    sizes = itertools.product(range(480, 801, 32), range(640, 1345, 32))
    return _stream(pyramid.to(memory_format=torch.channels_last), detect, sizes)


def sd_vae() -> Workload:
    """Stable Diffusion's decoder in bf16, for one image of 1024 x 1024."""
    widths = 128, 256, 512, 512
    vae = import_module("diffusers").AutoencoderKL(
        block_out_channels=widths,
        layers_per_block=2,
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
    )
    decoder, latent = vae.decoder.bfloat16().eval(), torch.randn(1, 4, 128, 128, dtype=torch.bfloat16)
    return Workload(decoder, torch.no_grad()(lambda: decoder(latent)))


def hunyuan_vae() -> Workload:
    """HunyuanVideo's decoder in bf16, for one tile of 17 frames of 256 x 256."""
    decoder = import_module("diffusers").AutoencoderKLHunyuanVideo().decoder.bfloat16().eval()
    latent = torch.randn(1, 16, 5, 32, 32, dtype=torch.bfloat16)
    return Workload(decoder, torch.no_grad()(lambda: decoder(latent)))


def wan_vae() -> Workload:
    """Wan's decoder in bf16, for 17 frames of 480 x 832. It is called once for each latent frame."""
    vae = import_module("diffusers").AutoencoderKLWan().bfloat16().eval()
    latent = torch.randn(1, 16, 5, 60, 104, dtype=torch.bfloat16)
    return Workload(vae.decoder, torch.no_grad()(lambda: vae.decode(latent).sample))


def _classifier_training(name: str, **options: Any) -> Workload:
    """SGD under bf16 autocast, channels last, on 128 images of 224 x 224."""
    model = import_module("torchvision.models").get_model(name, **options).to(memory_format=torch.channels_last)
    return Workload(model, trainer(model, model, torch.randn(128, 224, 224, 3).movedim(3, 1)))


def resnet50_training_defaults() -> Workload:
    """As PyTorch comes: fp32 with TF32 convolutions, channels first."""
    model = import_module("torchvision.models").resnet50()
    return Workload(model, trainer(model, model, torch.randn(128, 3, 224, 224), autocast=False))


def efficientnet_v2_training() -> Workload:
    """timm's EfficientNetV2-S on 64 images, channels last. Its many small layers make the host the limit."""
    model = import_module("timm").create_model("tf_efficientnetv2_s").to(memory_format=torch.channels_last)
    return Workload(model, trainer(model, model, torch.randn(64, 224, 224, 3).movedim(3, 1)))


def sd_unet() -> Workload:
    """Stable Diffusion's U-Net in fp16, for eight latents of 64 x 64."""
    unet = import_module("diffusers").UNet2DConditionModel(cross_attention_dim=768).half().eval()
    inputs = torch.randn(8, 4, 64, 64).half(), torch.tensor([500]), torch.randn(8, 77, 768).half()
    return Workload(unet, torch.no_grad()(lambda: unet(*inputs).sample))


class _UNetLevel(nn.Module):
    """One resolution of a 3-D U-Net, with all the coarser ones inside it."""

    def __init__(self, channels: int, widths: Sequence[int], stride: int) -> None:
        super().__init__()
        width, *coarser = widths
        self.encoder = self._twice(channels, width, stride)
        self.inner = _UNetLevel(width, coarser, 2) if coarser else None
        if coarser:
            self.up, self.decoder = nn.ConvTranspose3d(coarser[0], width, 2, 2), self._twice(2 * width, width, 1)

    @staticmethod
    def _twice(channels: int, width: int, stride: int) -> nn.Module:
        layers: list[nn.Module] = []
        for convolution in nn.Conv3d(channels, width, 3, stride, 1), nn.Conv3d(width, width, 3, padding=1):
            layers += convolution, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(inplace=True)
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Any:
        skip = self.encoder(x)
        return skip if self.inner is None else self.decoder(torch.cat([self.up(self.inner(skip)), skip], 1))


def unet3d_training() -> Workload:
    """Segmentation into three classes by SGD under bf16 autocast, channels first, on two volumes of 96 cubed."""
    model = nn.Sequential(_UNetLevel(1, (32, 64, 128, 256, 320), 1), nn.Conv3d(32, 3, 1))
    return Workload(model, trainer(model, model, torch.randn(2, 1, 96, 96, 96)))


def trainer(
    model: nn.Module, forward: Callable[[Tensor], Tensor], images: Tensor, autocast: bool = True
) -> Callable[[], Tensor]:
    """A classifier's step of SGD on fp32 weights, by default under bf16 autocast. It returns the logits."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)

    def step() -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
            logits = forward(images)
        optimizer.zero_grad()
        labels = logits.new_zeros(logits[:, 0].shape, dtype=torch.long)
        torch.autograd.backward(nn.functional.cross_entropy(logits.float(), labels))
        optimizer.step()
        return logits.detach()

    return step


STREAMS: dict[str, Factory] = {"hifigan_stream": hifigan_stream, "detection_stream": detection_stream}
JOBS: dict[str, Factory] = {
    "sd_vae": sd_vae,
    "sd_unet": sd_unet,
    "hunyuan_vae": hunyuan_vae,
    "wan_vae": wan_vae,
    "resnet50_training": partial(_classifier_training, "resnet50"),
    "resnet50_training_defaults": resnet50_training_defaults,
    "mobilenet_v2_training": partial(_classifier_training, "mobilenet_v2", dropout=0),
    "efficientnet_v2_training": efficientnet_v2_training,
    "unet3d_training": unet3d_training,
}
