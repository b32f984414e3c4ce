"""Times ERNIE-Image's step and its VAE in diffusers, on the CPU in float32, for `cargo xtask compare`.

The weights are random, at the published width. It prints `step SECONDS` for each step and `vae SECONDS` for each decode.
"""

import argparse
import time
from collections.abc import Callable

import torch
from diffusers import AutoencoderKLFlux2, ErnieImageTransformer2DModel

TEXT_WIDTH = 3072


def time_runs(stage: str, runs: int, run: Callable[[], object]) -> None:
    for _ in range(runs):
        start = time.perf_counter()
        run()
        print(f"{stage} {time.perf_counter() - start}", flush=True)


def time_steps(layers: int, side: int, text_tokens: int, runs: int) -> None:
    model = ErnieImageTransformer2DModel(
        hidden_size=4096, num_attention_heads=32, num_layers=layers, ffn_hidden_size=12288, text_in_dim=TEXT_WIDTH
    ).eval()
    latent = torch.randn(1, 128, side // 16, side // 16)
    timestep = torch.full((1,), 500.0)
    text = torch.randn(1, text_tokens, TEXT_WIDTH)
    lengths = torch.tensor([text_tokens])
    time_runs("step", runs, lambda: model(latent, timestep, text, lengths))


def time_decodes(side: int, runs: int) -> None:
    # oneDNN convolves in this layout, and would otherwise convert to it and back around each layer.
    vae = AutoencoderKLFlux2().eval().to(memory_format=torch.channels_last)
    latent = torch.randn(1, 32, side // 8, side // 8).contiguous(memory_format=torch.channels_last)
    time_runs("vae", runs, lambda: vae.decode(latent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ["--layers", "--side", "--text-tokens", "--steps", "--pictures", "--threads"]:
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with torch.inference_mode():
        time_steps(args.layers, args.side, args.text_tokens, args.pictures * args.steps)
        time_decodes(args.side, args.pictures)


if __name__ == "__main__":
    main()
