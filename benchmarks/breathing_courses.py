"""Phantom courses with known breathing and known daily shifts, through a node with its default settings."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from dicomnode.node.operations import set_amplitude
from tests.breathing_phantom import BreathingCourse
from tests.builders import PATIENT_ID
from tests.servers import Node

FRACTIONS, DEPTHS_MM = 3, (0, 3, 8, 18, 28)


def results(course: BreathingCourse, amplitudes: list[float | None]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), []
        course.write(folder / "input")
        (folder / "node.toml").write_text('[[routes]]\npipeline = "accumulate"\n')
        node = Node(folder)
        node.start("--config", folder / "node.toml")
        try:
            for amplitude in amplitudes:
                with node.catalog() as catalog:
                    set_amplitude(catalog, PATIENT_ID, amplitude, None)
                if not found:
                    node.send(folder / "input")
                summary = Path(node.case("accumulate", "kept")["result"], "summary.json")
                found.append(json.loads(summary.read_text())["structures"]["GTV"])
        finally:
            node.stop()
    return found


def main() -> None:
    print(
        "| Planned on | Depth (mm) | Amplitude | Dmean: true | Ours (95%) | Share | D95%: true | Ours (95%) | Share |"
    )
    for seed, depth_mm in enumerate(DEPTHS_MM):
        for state in (round(float(np.cos(np.random.default_rng(seed).uniform(0, np.pi)) ** 2), 2), None):
            course = BreathingCourse.drawn(depth_mm, state, FRACTIONS, seed + 10)
            amplitudes: list[float | None] = [depth_mm, None] if depth_mm >= 8 else [depth_mm]
            for amplitude, roi in zip(amplitudes, results(course, amplitudes), strict=True):
                cells = ["Average" if state is None else f"Static, at {state}", str(depth_mm)]
                cells.append("unknown" if amplitude is None else "given")
                for name, true in course.truth().items():
                    row = roi["metrics"][name]
                    missed = "" if row["low"] <= true <= row["high"] else " missed"
                    cells += [f"{true:.2f}", f"{row['delivered']:.2f} ({row['low']:.2f} to {row['high']:.2f}){missed}"]
                    cells.append(f"{roi['split'][name]['breathing_share']:.0%}")
                print(f"| {' | '.join(cells)} |", flush=True)
    still = BreathingCourse(0, None, np.zeros((1, 3)), np.ones(1)).truth()
    print("\nThe plan's own DVH, from its grid, less the formula's:")
    print(*(f"{name} {roi['metrics'][name]['planned'] - true:.2f} Gy" for name, true in still.items()))


if __name__ == "__main__":
    main()
