"""A teacher network: a small detection head on frozen DINOv2 features (Oquab et al., 2023)."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tassel_export.models.layers.blocks import ConvNorm, build_relu_sequence
from tassel_export.models.pretrained import load_pretrained_weights
from tassel_export.models.two_level import TwoLevelDetector

_EMBED_DIM = 384
_HEAD_COUNT = 6
_LAYER_COUNT = 12
_PATCH_PX = 14
_POSITION_GRID_SIZE = 37
_TOKEN_STRIDE = 16  # images are resized so that one patch covers this many input pixels
_FEATURE_LAYER_INTERVAL = 3
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
# Maps the keys of _VisionTransformer to those in the model.safetensors of facebook/dinov2-small.
_KEY_SUBSTITUTIONS = {
    r"^patch_embedding": "embeddings.patch_embeddings.projection",
    r"^(cls_token|position_embeddings)": r"embeddings.\1",
    r"^norm": "layernorm",
    r"^layers": "encoder.layer",
    r"(query|key|value)": r"attention.attention.\1",
    r"\.output": ".attention.output.dense",
    r"(fc\d)": r"mlp.\1",
    r"(layer_scale\d)": r"\1.lambda1",
}


class _TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(_EMBED_DIM, eps=1e-6)
        self.query = nn.Linear(_EMBED_DIM, _EMBED_DIM)
        self.key = nn.Linear(_EMBED_DIM, _EMBED_DIM)
        self.value = nn.Linear(_EMBED_DIM, _EMBED_DIM)
        self.output = nn.Linear(_EMBED_DIM, _EMBED_DIM)
        self.layer_scale1 = nn.Parameter(torch.ones(_EMBED_DIM))
        self.norm2 = nn.LayerNorm(_EMBED_DIM, eps=1e-6)
        self.fc1 = nn.Linear(_EMBED_DIM, 4 * _EMBED_DIM)
        self.fc2 = nn.Linear(4 * _EMBED_DIM, _EMBED_DIM)
        self.layer_scale2 = nn.Parameter(torch.ones(_EMBED_DIM))

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.norm1(tokens)
        query, key, value = (
            projection(normalized).unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens.addcmul(self.layer_scale1, self.output(attended))
        return tokens.addcmul(self.layer_scale2, self.fc2(F.gelu(self.fc1(self.norm2(tokens)))))


class _VisionTransformer(nn.Module):
    """A frozen ViT-S/14 that concatenates every third layer's tokens into a stride-16 tensor."""

    def __init__(self) -> None:
        super().__init__()
        token_count = 1 + _POSITION_GRID_SIZE**2
        self.patch_embedding = nn.Conv2d(3, _EMBED_DIM, _PATCH_PX, _PATCH_PX)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, _EMBED_DIM))
        self.position_embeddings = nn.Parameter(torch.zeros(1, token_count, _EMBED_DIM))
        self.layers = nn.ModuleList(_TransformerLayer() for _ in range(_LAYER_COUNT))
        self.norm = nn.LayerNorm(_EMBED_DIM, eps=1e-6)
        self.requires_grad_(False)

    def forward(self, images_rgb: Tensor) -> Tensor:
        grid_hw = [side // _TOKEN_STRIDE for side in images_rgb.shape[2:]]
        tokens = self._embed_images(images_rgb, grid_hw)
        features = []
        for layer_number, layer in enumerate(self.layers, start=1):
            tokens = layer(tokens)
            if layer_number % _FEATURE_LAYER_INTERVAL == 0:
                features.append(self.norm(tokens[:, 1:]))
        return torch.unflatten(torch.cat(features, dim=2), 1, grid_hw).permute(0, 3, 1, 2)

    def _embed_images(self, images_rgb: Tensor, grid_hw: list[int]) -> Tensor:
        """Return the class token followed by one token per cell of a `grid_hw` grid."""
        resized = F.interpolate(images_rgb, [side * _PATCH_PX for side in grid_hw], mode="bilinear")
        mean, std = images_rgb.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None]
        positions = self.position_embeddings[:, 1:].mT
        positions = positions.reshape(1, _EMBED_DIM, _POSITION_GRID_SIZE, -1)
        positions = F.interpolate(positions, grid_hw, mode="bicubic")
        patches = self.patch_embedding((resized - mean) / std) + positions
        cls_token = self.cls_token + self.position_embeddings[:, :1]
        return torch.cat([cls_token.expand(len(patches), -1, -1), patches.flatten(2).mT], dim=1)


class Dinov2Detector(TwoLevelDetector):
    """A detector that combines DINOv2 features with a convolutional stem.

    DINOv2 recognizes tassels in out-of-domain fields, but its features have a low resolution.
    The stem separates adjacent tassels and localizes their tips.
    """

    object_px = 48
    size_multiple = _TOKEN_STRIDE
    halo_px = None
    window_px = 448  # the cost of attention is quadratic in the tile area
    teacher_view_count = 1  # a forward pass costs about 100 times as much as Swift's
    is_exportable = False

    def __init__(self, class_count: int) -> None:
        feature_channels = _EMBED_DIM * _LAYER_COUNT // _FEATURE_LAYER_INTERVAL
        channels = 96
        super().__init__(
            stem=build_relu_sequence(ConvNorm(3, 32, kernel_size=4, stride=4), ConvNorm(32, 32, 3)),
            detail=build_relu_sequence(ConvNorm(32, channels, 3, 2)),
            context=_VisionTransformer(),
            narrow=nn.Sequential(
                nn.Dropout2d(0.1),
                build_relu_sequence(ConvNorm(feature_channels, 4 * channels)),
                nn.PixelShuffle(2),
            ),
            mix=build_relu_sequence(*(ConvNorm(channels, channels, 3) for _ in range(5))),
            head=nn.Conv2d(channels, 4 + class_count, 1),
        )

    def forward(self, images_rgb: Tensor) -> list[Tensor]:
        with torch.autocast("cuda", torch.bfloat16, enabled=images_rgb.is_cuda):
            features = self.context(images_rgb)
        return [self.head(self.mix(self.detail(self.stem(images_rgb)) + self.narrow(features)))]

    def load_backbone(self, path: Path) -> None:
        """Load the transformer's weights from the model.safetensors of facebook/dinov2-small."""
        load_pretrained_weights(self.context.state_dict(), path, _KEY_SUBSTITUTIONS, "dinov2-small")
