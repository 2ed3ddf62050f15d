"""An image-text network as a PatchNet for any words: each window gets a descriptor in the text space."""

from dataclasses import replace
from typing import Any

import torch
from timm.layers import AttentionPoolLatent
from torch import Tensor, nn
from torch.nn.functional import normalize

from patchnet.backbones.base import Origin
from patchnet.backbones.timm_style import TimmBackbone
from patchnet.ops import exact, onednn


class ImageTextBackbone(TimmBackbone):
    """A timm image tower whose head projects into the text space. Its logits are the scaled cosines to `words`.

    Where the tower pools by attention, a window is that pooling over the window's tokens alone. The softmax is a ratio
    of two sums over tokens, so both can be pooled like any feature map, and keys and values are computed once.
    """

    pools_slowly = True

    def __init__(self, model: Any, origin: Origin) -> None:
        if origin.text.get("pool") == "class token" and model.attn_pool is None:
            model.attn_pool, model.pool_include_prefix = ClassTokenPool(model.blocks[-1], model.norm), True
            model.blocks, model.norm = model.blocks[:-1], nn.Identity()
        super().__init__(model, origin)
        self.class_token, self.classes = False, len(origin.classes)
        self.words = nn.Parameter(self.mean.new_zeros(self.classes, self.width))

    def set_words(self, words: list[str], vectors: Tensor) -> None:
        self.words, self.classes = nn.Parameter(vectors.to(self.mean)), len(words)
        self.origin = replace(self.origin, classes=list(words))

    def poolable(self, output: Tensor) -> Tensor:
        """Each token's attention weight in each head, its weighted values, and what the pooling adds back."""
        if (pool := self._pool) is None:
            return super().poolable(output)
        with onednn.linear_layers(output):
            query, keys, values, residual = (
                pool.parts(output) if isinstance(pool, ClassTokenPool) else _parts(pool, output)
            )
        with exact(output.device):
            logits = (keys.float() * query.float()).sum(-1) * keys.shape[-1] ** -0.5  # (B, tokens, heads)
            weights = (logits - logits.amax(1, keepdim=True)).clamp_min(-60).exp()
            terms = torch.cat([weights, (weights[..., None] * values).flatten(2)], dim=2)
        cells = terms[:, self.prefix :]
        if self.prefix:  # every window attends to its share of the class token
            cells = cells + terms[:, : self.prefix].sum(1, keepdim=True) / cells.shape[1]
            cells = torch.cat([cells, residual.expand(-1, cells.shape[1], -1)], dim=2)
        return cells.unflatten(1, (round(cells.shape[1] ** 0.5), -1))

    def embed_windows(self, windows: Tensor) -> Tensor:
        if (pool := self._pool) is None:
            return super().embed_windows(windows)
        heads, width, sums = pool.num_heads, self.channels[-1], windows.flatten(1)
        attended = (sums[:, heads : heads + width].unflatten(1, (heads, -1)) / sums[:, :heads, None]).flatten(1)
        with onednn.linear_layers(attended):
            if isinstance(pool, ClassTokenPool):
                pooled = pool.finish(attended, sums[:, heads + width :])
            else:
                pooled = pool.proj(attended)
                pooled = pooled + pool.mlp(pool.norm(pooled))
            return normalize(self.model.head(self.model.fc_norm(pooled)).float())

    def embed_cells(self, cells: Tensor) -> Tensor:
        if self._pool is None:
            return super().embed_cells(cells)
        tokens = torch.cat([cells.mean(0).expand(self.prefix, -1), cells])  # their mean stands in for a class token
        return self.embed_windows(self.poolable(tokens[None]).flatten(0, 2)[:, None, None])

    def classify(self, descriptors: Tensor) -> Tensor:
        if not hasattr(self, "words"):
            return descriptors[..., :0]
        with exact(descriptors.device), onednn.linear_layers(descriptors):  # the scale would magnify any rounding
            return nn.functional.linear(descriptors.to(self.words.dtype), self.origin.text["scale"] * self.words, None)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.run(images, [self.last + 1])[self.last + 1])

    def classifier_weights(self) -> list[nn.Parameter]:
        return [self.words]

    def replace_classifier(self, classes: list[str]) -> None:
        self.set_words(classes, 0.01 * normalize(torch.randn(len(classes), self.width)))

    @property
    def _pool(self) -> Any:
        pool = getattr(self.model, "attn_pool", None)
        return pool if self.origin.text.get("pool") and isinstance(pool, AttentionPoolLatent | ClassTokenPool) else None

    def _embed(self, final: Any) -> Tensor:
        return normalize(self.model.forward_head(final).float())


class ClassTokenPool(nn.Module):
    """CLIP's last block and norm. Only the class token's output is used, so that block is an attention pooling."""

    def __init__(self, block: Any, norm: nn.Module) -> None:
        super().__init__()
        self.block, self.norm, self.num_heads = block, norm, block.attn.num_heads

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.block(tokens)[:, 0])

    def parts(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        queries, keys, values = (
            self.block.attn.qkv(self.block.norm1(tokens)).unflatten(2, (3, self.num_heads, -1)).unbind(2)
        )
        return queries[:, :1], keys, values, tokens[:, :1]

    def finish(self, attended: Tensor, class_token: Tensor) -> Tensor:
        x = class_token + self.block.ls1(self.block.attn.proj(attended))
        return self.norm(x + self.block.ls2(self.block.mlp(self.block.norm2(x))))


def _parts(pool: Any, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """SigLIP's learned query (1, 1, heads, d), and the keys and values (B, tokens, heads, d)."""
    keys, values = pool.kv(tokens).unflatten(2, (2, pool.num_heads, -1)).unbind(2)
    query = pool.q(pool.latent).unflatten(2, (pool.num_heads, -1))
    return pool.q_norm(query), pool.k_norm(keys), values, tokens[:, :0]
