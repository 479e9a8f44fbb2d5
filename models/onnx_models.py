"""The ONNX workloads. Nothing here imports torch until a model has to be exported.

Groups: `core` is the benchmark set, `extra` covers other file formats and operators, and
`held_out` is for scoring only, never for tuning. Those of `rows` compute rows in vain.
"""

from models import arrays
from models.onnx_workload import Axes, Exported, OnnxWorkload, Published
from models.sizes import by_size

__all__ = ["ONNX_MODELS", "OnnxWorkload"]

_BATCH = ("batch",)
_SEQUENCE = ("batch", "length")
_TARGET = ("batch", "target_length")
_PLANES = ("batch", None, "height", "width")

_TEXT: Axes = {"input_ids": _SEQUENCE, "attention_mask": _SEQUENCE}
_TEXT_TO_TEXT: Axes = {**_TEXT, "decoder_input_ids": _TARGET}
_TEXT_WITH_PAST: Axes = {
    "input_ids": _SEQUENCE,
    "attention_mask": ("batch", "total_length"),
    **{f"past_key_values.{name}": ("batch", None, "past_length") for name in arrays.KV_NAMES},
}
_PRESENTS: Axes = {f"present.{name}": ("batch", None, "total_length") for name in arrays.KV_NAMES}

_MINILM = "Xenova/all-MiniLM-L6-v2"

_SENTENCES = by_size((1, 16), (3, 37), (8, 512))
_DOCUMENT = by_size((1, 16), (3, 37), (1, 1024))
_TRANSLATION = by_size((1, 16, 8), (3, 37, 11), (1, 1024, 256))
_IMAGES = by_size((1,), (3,), (8,))

_WORKLOADS = [
    OnnxWorkload(
        "minilm", "core", Published(_MINILM, "onnx/model.onnx"), arrays.typed_text, _SENTENCES
    ),
    OnnxWorkload(
        "piper",
        "core",
        Published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        arrays.phonemes,
        by_size((1, 16), (3, 37), (1, 256)),
    ),
    OnnxWorkload(
        "whisper_encoder",
        "core",
        Exported({"input_features": _BATCH}, {"last_hidden_state": _BATCH}),
        arrays.spectrogram,
        # Whisper always takes 30 s of audio, so only the batch can tell the sizes apart.
        by_size((2,), (3,), (1,)),
    ),
    OnnxWorkload(
        "distilgpt2", "core", Exported(_TEXT, {"logits": _SEQUENCE}), arrays.text, _DOCUMENT
    ),
    OnnxWorkload(
        "t5",
        "core",
        Exported(_TEXT_TO_TEXT, {"logits": _TARGET}),
        arrays.text_to_text,
        _TRANSLATION,
    ),
    OnnxWorkload(
        "deberta", "core", Exported(_TEXT, {"last_hidden_state": _SEQUENCE}), arrays.text, _DOCUMENT
    ),
    OnnxWorkload(
        "unet",
        "core",
        Exported(
            {"sample": _PLANES, "timestep": _BATCH, "encoder_hidden_states": _BATCH},
            {"out_sample": _PLANES},
        ),
        arrays.latents,
        # It halves height and width twice, so both must be multiples of 4.
        by_size((1, 8, 8), (3, 20, 28), (1, 64, 64)),
    ),
    OnnxWorkload(
        "smollm2",
        "extra",
        Exported(_TEXT, {"logits": _SEQUENCE}, dynamo=True, external_data=True),
        arrays.text,
        _DOCUMENT,
    ),
    OnnxWorkload(
        "decoder_kv",
        "extra",
        Exported(_TEXT_WITH_PAST, {"logits": _SEQUENCE, **_PRESENTS}),
        arrays.text_with_past,
        by_size((1, 1, 15), (3, 5, 37), (1, 512, 1536)),
    ),
    OnnxWorkload(
        "minilm_quantized",
        "extra",
        Published(_MINILM, "onnx/model_quantized.onnx"),
        arrays.typed_text,
        _SENTENCES,
    ),
    OnnxWorkload(
        "resnet18_qdq",
        "extra",
        Exported({"pixel_values": _BATCH}, {"logits": _BATCH}, qdq=True),
        arrays.image,
        _IMAGES,
    ),
    OnnxWorkload(
        "resnet50",
        "extra",
        Exported({"pixel_values": _BATCH}, {"logits": _BATCH}),
        arrays.image,
        _IMAGES,
    ),
    OnnxWorkload(
        "vit",
        "held_out",
        Exported({"pixel_values": _BATCH}, {"logits": _BATCH}, dynamo=True),
        arrays.image,
        _IMAGES,
    ),
    OnnxWorkload(
        "dinov2",
        "held_out",
        Exported({"pixel_values": _PLANES}, {"last_hidden_state": ("batch", "patches")}),
        arrays.image,
        by_size((1, 56, 56), (3, 98, 154), (1, 518, 518)),
    ),
    OnnxWorkload(
        "wav2vec2",
        "held_out",
        Exported({"input_values": ("batch", "samples")}, {"logits": ("batch", "frames")}),
        arrays.waveform,
        by_size((1, 5440), (3, 12007), (1, 160_000)),
    ),
    OnnxWorkload(
        "distilbert",
        "held_out",
        Exported(_TEXT, {"logits": _BATCH}, dynamo=True),
        arrays.text,
        _SENTENCES,
    ),
    OnnxWorkload(
        "bart",
        "held_out",
        Exported(_TEXT_TO_TEXT, {"logits": _TARGET}),
        arrays.text_to_text,
        _TRANSLATION,
    ),
    OnnxWorkload(
        "convnext",
        "held_out",
        Exported({"pixel_values": _PLANES}, {"logits": _BATCH}, dynamo=True),
        arrays.image,
        by_size((1, 64, 64), (3, 101, 139), (1, 768, 768)),
    ),
    OnnxWorkload(
        "reranker",
        "rows",
        Exported({**_TEXT, "token_type_ids": _SEQUENCE}, {"logits": _BATCH}),
        arrays.typed_text,
        by_size((1, 16), (3, 37), (16, 192)),
    ),
    OnnxWorkload(
        "reward_model",
        "rows",
        Exported(_TEXT, {"logits": _BATCH}),
        arrays.padded_text,
        by_size((1, 16), (3, 37), (8, 256)),
    ),
    OnnxWorkload(
        "sam_decoder",
        "rows",
        Exported(
            {"image_embeddings": (), "input_points": (None, "prompts")},
            {"iou_scores": (None, "prompts"), "pred_masks": (None, "prompts")},
        ),
        arrays.points_on_an_image,
        by_size((1,), (3,), (16,)),
    ),
    OnnxWorkload(
        "detr",
        "rows",
        Exported({"pixel_values": _BATCH}, {"logits": _BATCH}),
        arrays.image,
        _IMAGES,
    ),
]

ONNX_MODELS: dict[str, OnnxWorkload] = {workload.name: workload for workload in _WORKLOADS}
