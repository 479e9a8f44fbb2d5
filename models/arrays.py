"""Valid random inputs. Each function takes a generator and the sizes of its dynamic axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]
MakeFeeds = Callable[..., Feeds]

# The layout of SmolLM2-135M with fewer layers.
KV_LAYERS, KV_HEADS, KV_HEAD_WIDTH = 4, 3, 64
KV_NAMES = [f"{layer}.{part}" for layer in range(KV_LAYERS) for part in ("key", "value")]


def normal(rng: Generator, *shape: int) -> NDArray[np.float32]:
    return rng.standard_normal(shape, dtype=np.float32)


def token_ids(rng: Generator, batch: int, length: int) -> NDArray[np.int64]:
    """Inside every vocabulary here, and above BERT's special and unused tokens."""
    return rng.integers(1000, 8000, (batch, length), dtype=np.int64)


def row_lengths(batch: int, length: int) -> NDArray[np.int64]:
    """The first row is full; the others fall towards half of it."""
    return length - np.arange(batch, dtype=np.int64) * length // (2 * batch)


def padded_mask(batch: int, length: int) -> NDArray[np.int64]:
    return (np.arange(length) < row_lengths(batch, length)[:, None]).astype(np.int64)


def prompt(rng: Generator, batch: int, length: int) -> Feeds:
    return {"input_ids": token_ids(rng, batch, length)}


def padded_text(rng: Generator, batch: int, length: int) -> Feeds:
    """The padding is token 0."""
    mask = padded_mask(batch, length)
    return {"input_ids": token_ids(rng, batch, length) * mask, "attention_mask": mask}


def points_on_an_image(rng: Generator, prompts: int) -> Feeds:
    points = 1000 * rng.random((1, prompts, 1, 2), dtype=np.float32)
    return {"image_embeddings": normal(rng, 1, 256, 64, 64), "input_points": points}


def text(rng: Generator, batch: int, length: int) -> Feeds:
    return {
        "input_ids": token_ids(rng, batch, length),
        "attention_mask": padded_mask(batch, length),
    }


def typed_text(rng: Generator, batch: int, length: int) -> Feeds:
    return text(rng, batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def text_to_text(rng: Generator, batch: int, length: int, target: int) -> Feeds:
    return text(rng, batch, length) | {"decoder_input_ids": token_ids(rng, batch, target)}


def text_with_past(rng: Generator, batch: int, length: int, past: int) -> Feeds:
    # Generation pads on the left.
    mask = padded_mask(batch, past + length)[:, ::-1].copy()
    return {"input_ids": token_ids(rng, batch, length), "attention_mask": mask} | {
        f"past_key_values.{name}": normal(rng, batch, KV_HEADS, past, KV_HEAD_WIDTH)
        for name in KV_NAMES
    }


def phonemes(rng: Generator, batch: int, length: int) -> Feeds:
    return {
        "input": rng.integers(3, 130, (batch, length), dtype=np.int64),
        "input_lengths": row_lengths(batch, length),
        # Noise, length and duration-noise scales: without noise the output is deterministic.
        "scales": np.array([0, 1, 0], np.float32),
    }


def spectrogram(rng: Generator, batch: int) -> Feeds:
    return {"input_features": normal(rng, batch, 80, 3000) / 2}


def waveform(rng: Generator, batch: int, samples: int) -> Feeds:
    return {"input_values": normal(rng, batch, samples)}


def image(rng: Generator, batch: int, height: int = 224, width: int = 224) -> Feeds:
    return {"pixel_values": normal(rng, batch, 3, height, width)}


def latents(rng: Generator, batch: int, height: int, width: int) -> Feeds:
    return {
        "sample": normal(rng, batch, 4, height, width),
        "timestep": rng.integers(0, 1000, batch).astype(np.float32),
        "encoder_hidden_states": normal(rng, batch, 77, 256),
    }
