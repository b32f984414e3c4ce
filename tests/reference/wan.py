"""Wan 2.1 T2V 1.3B, 2.2 T2V A14B and 2.2 TI2V 5B in diffusers."""

from pathlib import Path
from typing import Any

import PIL.Image
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

import t5
import vaes
from case import Case
from weights import build, count, find, read

MODEL, TEXT_ENCODERS, VAE = "Wan2.?-T*B-[!L]*.gguf", ["umt5-*.gguf"], "wan*_vae.safetensors"
SECOND_MODEL = {"--low-noise-model": "Wan2.2-*-LowNoise-*.gguf"}
SHIFTS = {"wan": 8.0, "wan-a14b": 12.0, "wan-5b": 5.0}


def transformer(path: Path) -> Any:
    state = convert_wan_transformer_to_diffusers(read(path))
    width, channels = state["patch_embedding.weight"].shape[:2]
    return build(
        lambda: WanTransformer3DModel(
            num_attention_heads=width // 128,
            in_channels=channels,
            out_channels=channels,
            text_dim=state["condition_embedder.text_embedder.linear_1.weight"].shape[1],
            ffn_dim=len(state["blocks.0.ffn.net.0.proj.weight"]),
            num_layers=count(state, "blocks"),
        ),
        state,
    )


def generate(folder: Path, case: Case, device: str) -> PIL.Image.Image:
    """The frames, one below the other."""
    encoder, tokenizer = t5.load(find(folder, TEXT_ENCODERS[0]), multilingual=True)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": SHIFTS[case.family]}
    parts = {"transformer": transformer(find(folder, MODEL)), "expand_timesteps": case.family == "wan-5b"}
    guidance = {"guidance_scale": case.cfg}
    if case.family == "wan-a14b":
        parts |= {"transformer_2": transformer(find(folder, *SECOND_MODEL.values())), "boundary_ratio": 0.875}
        guidance = {"guidance_scale": 4.0, "guidance_scale_2": 3.0} if case.preset else guidance
    vae = vaes.wan(find(folder, VAE))
    pipeline = WanPipeline(tokenizer, encoder, vae, UniPCMultistepScheduler(**flow), **parts).to(device)
    video = pipeline(**case.pipeline_arguments(), **guidance, num_frames=case.frames, max_sequence_length=512)
    return PIL.Image.fromarray((video.frames[0].reshape(-1, case.width, 3) * 255).round().astype("uint8"))
