"""A small causal language model that returns its loss, and needs no other library."""

from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Layer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.heads = max(2, width // 64)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        up, down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down, nn.Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """Its head shares the embedding's weight."""

    def __init__(self, layers=2, dropout=0.0, checkpointed=False, words=2000, width=32) -> None:
        super().__init__()
        self.embed, self.checkpointed = nn.Embedding(words, width), checkpointed
        self.layers = nn.ModuleList(Layer(width, dropout) for _ in range(layers))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        logits = functional.linear(x / x.shape[-1], self.embed.weight).float().flatten(0, 1)
        return functional.cross_entropy(logits, tokens.roll(1).flatten(), ignore_index=7)
