"""Scores the `population` model on each tidal patient left out in turn; with --write, refits the shipped one."""

import argparse
from pathlib import Path

import numpy as np

from dicomnode.motion.population import PopulationModel, anchored, excursion_mm
from dicomnode.pipelines.models import save_model
from tests.real_data import unpacked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    tables = [np.loadtxt(f, delimiter=",", skiprows=1) for f in sorted(unpacked("lung_motion").glob("tidal/*"))]
    patients = [(table[:, 3:], table[:, :3]) for table in tables]
    errors = []
    for k, (exhale, inhale) in enumerate(patients):
        true = anchored(exhale, inhale)
        predicted = PopulationModel.fit(patients[:k] + patients[k + 1 :]).in_lungs(exhale) * excursion_mm(true[:, 2])
        errors.append([np.linalg.norm(true - guess, axis=1).mean() for guess in (0, predicted)])
    print("mean point error, left out: no motion {:.2f} mm, model {:.2f} mm".format(*np.mean(errors, axis=0)))
    if arguments.write:
        save_model(PopulationModel.fit(patients), Path(__file__).parents[1] / "models/population.safetensors")


if __name__ == "__main__":
    main()
