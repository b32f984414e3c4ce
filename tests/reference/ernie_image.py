"""ERNIE-Image Turbo in diffusers."""

from pathlib import Path
from typing import Any

from diffusers import ErnieImagePipeline, ErnieImageTransformer2DModel, FlowMatchEulerDiscreteScheduler
from PIL.Image import Image
from transformers import Ministral3Config, Ministral3Model

import vaes
from case import Case
from weights import LanguageModelFile, build, count, find, read

MODEL, TEXT_ENCODERS, VAE = "ernie-image-*.gguf", ["ministral-*.gguf"], "flux2-vae.safetensors"


def generate(folder: Path, case: Case, device: str) -> Image:
    state = read(find(folder, MODEL))
    width, text_width = state["text_proj.weight"].shape
    transformer = build(
        lambda: ErnieImageTransformer2DModel(
            hidden_size=width,
            num_attention_heads=width // 128,
            num_layers=count(state, "layers"),
            ffn_hidden_size=len(state["layers.0.mlp.up_proj.weight"]),
            text_in_dim=text_width,
        ),
        state,
    )
    file = LanguageModelFile(find(folder, TEXT_ENCODERS[0]))
    # The published YaRN constants are this configuration's defaults.
    encoder = build(lambda: Ministral3Model(Ministral3Config(**file.config())), file.state())
    tokenizer = file.tokenizer(bos_token="<s>", model_max_length=2048)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=4.0)
    pipeline: Any = ErnieImagePipeline(transformer, vaes.flux2(folder / VAE), encoder, tokenizer, scheduler)
    return pipeline.to(device)(**case.pipeline_arguments(), guidance_scale=case.cfg).images[0]
