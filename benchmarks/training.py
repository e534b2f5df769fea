"""Trains on the carried 4DCTs with each loss, and scores each model on the held-out ones with `evaluate`."""

import argparse
import json
from pathlib import Path
from typing import get_args

from benchmarks.carried_motion import HELD_OUT_ANATOMIES
from benchmarks.running import dicomnode
from dicomnode.choices import Loss

KEYS = "field_error_mm", "mae_hu", "ssim", "lung_volume_variation_percent", "total_variation"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("carried", type=Path, help="as benchmarks.carried_motion wrote it")
    parser.add_argument("out", type=Path, help="gets labels/ and a folder for each loss")
    parser.add_argument("losses", nargs="*", default=get_args(Loss))
    arguments = parser.parse_args()
    options = ["--cache", arguments.out / "labels", "--epochs", 8]
    options += [part for name in HELD_OUT_ANATOMIES for part in ("--held-out", name)]
    for loss in arguments.losses:
        model, scores = arguments.out / loss / "model", arguments.out / loss / "scores"
        dicomnode("train", arguments.carried, "--loss", loss, *options, "--out", model)
        held_out = (arguments.carried / anatomy for anatomy in HELD_OUT_ANATOMIES)
        dicomnode("evaluate", *held_out, "--model", model, "--out", scores)
        trained, scored = (json.loads((folder / "summary.json").read_text()) for folder in (model, scores))
        curve = [trained["held_out_error_mm"]["start"], *(epoch["held_out_mm"] for epoch in trained["history"])]
        print(f"{loss}: the network's own held-out error by epoch {curve}")
        for name, found in scored["end_inhale"].items():
            print(f"  {name}:", {key: found[key] for key in KEYS}, flush=True)


if __name__ == "__main__":
    main()
