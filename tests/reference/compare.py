"""Compares ggdit's picture with diffusers' in float32, on the files that `cargo xtask synth FAMILY FOLDER` wrote.

It needs a built `ggdit`, and neither Rust nor a network. It exits with 1 if a picture is below its threshold.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageSequence

from case import Case
from weights import find

# In dB. CUDA has BF16 activations, and `fast` rounds them to 8 bits.
THRESHOLDS = {
    ("cpu", "exact"): 60.0,
    ("cuda", "exact"): 38.0,
    ("wgpu", "exact"): 38.0,
    ("cpu", "fast"): 33.0,
    ("cuda", "fast"): 33.0,
    ("wgpu", "fast"): 33.0,
}


def psnr(first: Image.Image, second: Image.Image) -> float:
    error = np.mean((np.asarray(first, np.float64) - np.asarray(second, np.float64)) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def frames_of(path: Path, mode: str) -> Image.Image:
    """A PNG's frames, one below the other."""
    frames = ImageSequence.Iterator(Image.open(path))
    return Image.fromarray(np.vstack([np.asarray(frame.convert(mode)) for frame in frames]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bin", default="target/release/ggdit")
    parser.add_argument(
        "--device", choices=["cpu", "cuda", "wgpu"], default="cpu", help="ggdit's; diffusers takes any GPU"
    )
    parser.add_argument("--precision", choices=["exact", "fast"], nargs="+", default=["exact"])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--height", type=int, default=256)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--cfg", type=float, default=1.0)
    parser.add_argument("--frames", type=int, default=1)
    parser.add_argument("--controlnet", type=Path)
    parser.add_argument("--control-image", type=Path)
    parser.add_argument("--variant")
    parser.add_argument("--reference", type=Path, action="append", default=[], dest="references")
    parser.add_argument("--reference-size", type=int)
    parser.add_argument("--first-frame", type=Path)
    parser.add_argument("--last-frame", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder to leave the pictures in")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    settings = ["family", "variant", "width", "height", "steps", "cfg", "frames"]
    settings += ["controlnet", "control_image", "references", "reference_size", "first_frame", "last_frame"]
    case = Case(**{name: getattr(args, name) for name in settings})
    family = case.reference()
    files = [f"--model={find(args.folder, family.MODEL)}", f"--vae={find(args.folder, family.VAE)}"]
    files += [f"--text-encoder={find(args.folder, pattern)}" for pattern in family.TEXT_ENCODERS]
    for flag, pattern in getattr(family, "SECOND_MODEL", {}).items():
        files += [f"{flag}={path}" for path in args.folder.glob(pattern)]

    with tempfile.TemporaryDirectory() as scratch:
        out = args.keep or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        pictures = {precision: out / f"{args.family}-{args.device}-{precision}.png" for precision in args.precision}
        for precision, path in pictures.items():
            options = [f"--device={args.device}", f"--precision={precision}", "-o", str(path)]
            subprocess.run([args.bin, "generate", *case.command_arguments(), *files, *options], check=True)

        torch.backends.cudnn.allow_tf32 = False
        expected = family.generate(args.folder, case, "cuda" if torch.cuda.is_available() else "cpu")
        expected.save(out / f"{args.family}-diffusers.png")
        scores = {precision: psnr(frames_of(path, expected.mode), expected) for precision, path in pictures.items()}

    for precision, score in scores.items():
        needed = THRESHOLDS[args.device, precision]
        print(f"{args.family} {case.width}x{case.height} {args.device} {precision}: {score:.1f} dB, {needed} needed")
    return int(any(score < THRESHOLDS[args.device, precision] for precision, score in scores.items()))


if __name__ == "__main__":
    sys.exit(main())
