"""Models of a dozen families from `transformers`, unchanged, with inputs for a training step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf


class Scale(NamedTuple):
    width: int
    layers: int
    heads: int
    vocabulary: int


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY, SMALL = Scale(32, 1, 2, 99), Scale(256, 4, 4, 8000)


def _encoder(scale):
    return {
        "hidden_size": scale.width,
        "num_hidden_layers": scale.layers,
        "num_attention_heads": scale.heads,
        "intermediate_size": 4 * scale.width,
    }


def _text_encoder(scale):
    return {**_encoder(scale), "vocab_size": scale.vocabulary}


def _decoder(scale):
    return {**_text_encoder(scale), "num_key_value_heads": scale.heads // 2}


def _both_stacks(scale):
    sizes = {"layers": max(scale.layers // 2, 1), "attention_heads": scale.heads, "ffn_dim": 4 * scale.width}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    return {**stacks, "d_model": scale.width, "vocab_size": scale.vocabulary}


def _texts(model, batch, length):
    """The last text is padded."""
    ids = torch.randint(4, model.config.vocab_size, (batch, length))
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def labelled_texts(model, batch, length):
    return {**_texts(model, batch, length), "labels": torch.randint(2, (batch,))}


def continued_texts(model, batch, length):
    texts = _texts(model, batch, length)
    return {**texts, "labels": texts["input_ids"].masked_fill(texts["attention_mask"] == 0, -100)}


def translations(model, batch, length):
    return {**_texts(model, batch, length), "labels": _texts(model, batch, length - 3)["input_ids"]}


def images(model, batch, length):
    side = getattr(model.config, "image_size", 96)
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(2, (batch,))}


def spectrograms(model, batch, length):
    features = torch.randn(batch, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": features, "labels": _texts(model, batch, length // 2)["input_ids"]}


def waveforms(model, batch, length):
    return {"input_values": torch.randn(batch, 320 * length), "labels": torch.randint(2, (batch,))}


class Family(NamedTuple):
    build: Callable  # of a scale, which a pretrained model ignores
    inputs: Callable
    batch: int = 8


def _small(kind, inputs, settings):
    return Family(lambda scale: kind(kind.config_class(**settings(scale))), inputs)


def _pretrained(kind, inputs, name, batch):
    return Family(lambda _: kind.from_pretrained(name, dtype=torch.float32), inputs, batch)


def _stages(scale, count):
    return [scale.width // 4 * 2**stage for stage in range(count)]


FAMILIES = {
    "bert": _pretrained(hf.BertForSequenceClassification, labelled_texts, MINILM, 8),
    "deberta": _small(
        hf.DebertaV2ForMaskedLM,
        continued_texts,
        lambda s: {
            **_text_encoder(s),
            "relative_attention": True,
            "pos_att_type": ["c2p", "p2c"],
            "position_buckets": 32,
        },
    ),
    "gpt2": _pretrained(hf.GPT2LMHeadModel, continued_texts, "distilbert/distilgpt2", 4),
    "llama": _small(hf.LlamaForCausalLM, continued_texts, _decoder),
    "bloom": _small(
        hf.BloomForCausalLM,
        continued_texts,
        lambda s: {
            "hidden_size": s.width,
            "n_layer": s.layers,
            "n_head": s.heads,
            "vocab_size": s.vocabulary,
        },
    ),
    "t5": _small(
        hf.T5ForConditionalGeneration,
        translations,
        lambda s: {
            "d_model": s.width,
            "d_kv": s.width // s.heads,
            "d_ff": 4 * s.width,
            "num_layers": max(s.layers // 2, 1),
            "num_heads": s.heads,
            "vocab_size": s.vocabulary,
            "decoder_start_token_id": 0,
        },
    ),
    "bart": _small(hf.BartForConditionalGeneration, translations, _both_stacks),
    "vit": _small(
        hf.ViTForImageClassification, images, lambda s: {**_encoder(s), "image_size": 32 * s.heads + 32}
    ),
    "resnet": _small(
        hf.ResNetForImageClassification,
        images,
        lambda s: {
            "embedding_size": s.width // 4,
            "hidden_sizes": _stages(s, s.heads),
            "depths": [min(s.layers, 2)] * s.heads,
            "layer_type": "basic",
        },
    ),
    "convnext": _small(
        hf.ConvNextForImageClassification,
        images,
        lambda s: {
            "num_stages": s.heads,
            "hidden_sizes": _stages(s, s.heads),
            "depths": [min(s.layers, 2)] * s.heads,
            "image_size": 32 * s.heads,
        },
    ),
    "whisper": _pretrained(hf.WhisperForConditionalGeneration, spectrograms, "openai/whisper-tiny", 2),
    "wav2vec2": _small(
        hf.Wav2Vec2ForSequenceClassification,
        waveforms,
        # Its SpecAugment and its dropping of layers choose at random in Python.
        lambda s: {
            **_encoder(s),
            "conv_dim": [s.width // 4] * 7,
            "num_conv_pos_embeddings": s.width // 8,
            "num_conv_pos_embedding_groups": s.heads,
            "mask_time_prob": 0.0,
            "layerdrop": 0.0,
        },
    ),
}


def without_dropout(model):
    """In training mode, but with results that two libraries can agree on."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)
    return model.train()
