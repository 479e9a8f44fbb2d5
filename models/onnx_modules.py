"""The PyTorch modules behind the exported ONNX workloads."""

from collections.abc import Callable, Sequence
from typing import Any

import transformers
from torch import Tensor, nn

from models.arrays import KV_HEAD_WIDTH, KV_HEADS, KV_LAYERS
from models.torch_helpers import Positional, from_config, jitter

Builder = Callable[[Sequence[str]], nn.Module]
"""Takes the input names, in the order in which the module will receive its tensors."""


def pretrained(class_name: str, repo: str, part: str = "", **options: Any) -> Builder:
    def build(names: Sequence[str]) -> nn.Module:
        model = getattr(transformers, class_name).from_pretrained(repo, dtype="float32")
        return Positional(model.get_submodule(part), names, **options)

    return build


def random_weights(class_name: str, config: dict[str, Any], **options: Any) -> Builder:
    return lambda names: Positional(from_config(class_name, **config), names, **options)


def unet(names: Sequence[str]) -> nn.Module:
    import diffusers  # Slow to import, and only this model needs it.

    unet_class: Any = diffusers.UNet2DConditionModel
    model = unet_class(
        block_out_channels=(64, 128, 256),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=256,
    )
    return Positional(jitter(model), names)


class CachedDecoder(nn.Module):
    """A Llama that takes past keys and values as flat inputs, and returns the present ones."""

    def __init__(self) -> None:
        super().__init__()
        self.model = from_config(
            "LlamaForCausalLM",
            vocab_size=8000,
            hidden_size=3 * KV_HEADS * KV_HEAD_WIDTH,
            intermediate_size=1536,
            num_hidden_layers=KV_LAYERS,
            num_attention_heads=3 * KV_HEADS,
            num_key_value_heads=KV_HEADS,
        )

    def forward(self, input_ids: Tensor, mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache: Any = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(input_ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


class SamDecoder(nn.Module):
    """Segment Anything's prompt encoder and mask decoder, on an image that is encoded already."""

    def __init__(self) -> None:
        super().__init__()
        unused = {"num_hidden_layers": 1, "global_attn_indexes": []}
        self.model = from_config("SamModel", vision_config=unused)

    def forward(self, image: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(image_embeddings=image, input_points=points)
        return output.iou_scores, output.pred_masks


# The layout of DeBERTa-v3-xsmall, with half its layers and a small vocabulary.
_DEBERTA = {
    "vocab_size": 8000,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "relative_attention": True,
    "position_buckets": 256,
    "position_biased_input": False,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
}
_RESNET18 = {
    "layer_type": "basic",
    "depths": [2, 2, 2, 2],
    "hidden_sizes": [64, 128, 256, 512],
    "num_labels": 1000,
}
_BART = {
    "vocab_size": 8000,
    "d_model": 512,
    "encoder_layers": 3,
    "decoder_layers": 3,
    "encoder_attention_heads": 8,
    "decoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
    "decoder_ffn_dim": 2048,
}
# The layout of SmolLM2-135M with six layers. It scores the last token that is not padding.
_REWARD_MODEL = {
    "vocab_size": 8000,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "pad_token_id": 0,
    "num_labels": 1,
}
_DETR = {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}}
# The default layer scale of 1e-6 would hide every block from a comparison of outputs.
_CONVNEXT = {"depths": [2, 2, 4, 2], "layer_scale_init_value": 1.0, "num_labels": 1000}

BUILDERS: dict[str, Builder] = {
    "whisper_encoder": pretrained("WhisperModel", "openai/whisper-tiny", part="encoder"),
    "distilgpt2": pretrained("GPT2LMHeadModel", "distilbert/distilgpt2", use_cache=False),
    "t5": pretrained("T5ForConditionalGeneration", "google-t5/t5-small", use_cache=False),
    "deberta": random_weights("DebertaV2Model", _DEBERTA),
    "unet": unet,
    "smollm2": pretrained("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M", use_cache=False),
    "decoder_kv": lambda names: CachedDecoder(),
    "resnet18_qdq": random_weights("ResNetForImageClassification", _RESNET18),
    "resnet50": pretrained("ResNetForImageClassification", "microsoft/resnet-50"),
    "vit": pretrained("ViTForImageClassification", "google/vit-base-patch16-224"),
    "dinov2": pretrained("Dinov2Model", "facebook/dinov2-small"),
    "wav2vec2": pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"),
    "distilbert": pretrained(
        "DistilBertForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "bart": random_weights("BartForConditionalGeneration", _BART, use_cache=False),
    "convnext": random_weights("ConvNextForImageClassification", _CONVNEXT),
    "reranker": pretrained("BertForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "reward_model": random_weights(
        "LlamaForSequenceClassification", _REWARD_MODEL, use_cache=False
    ),
    "sam_decoder": lambda names: SamDecoder(),
    "detr": random_weights("DetrForObjectDetection", _DETR),
}
