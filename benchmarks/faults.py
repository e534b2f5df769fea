"""The long fault run, on SQLite and on PostgreSQL with two workers. It fails at the first thing that is lost."""

import argparse
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from tests.faults import fault_run, write_batches
from tests.postgresql import postgresql


def counted(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--database", choices=["SQLite", "PostgreSQL"], action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        batches = write_batches(Path(name, "input"), courses=5, days=5, thoraxes=4)
        undisturbed = fault_run(Path(name, "undisturbed"), batches, 0)
        print("| Catalog | Killed | While | Takeovers | Acknowledged, all intact | Final, all as undisturbed |")
        print("| --- " * 6 + "|")
        for database in options.database or ["SQLite", "PostgreSQL"]:
            with postgresql() if database == "PostgreSQL" else nullcontext() as server:
                found = fault_run(Path(name, database), batches, options.kills, options.seed, server)
            assert found.finals == undisturbed.finals
            finals = f"{sum(len(objects) for objects, _ in found.finals.values())} in {len(found.finals)} cases"
            cells = database, counted(found.kills), counted(found.during), found.takeovers, found.acknowledged, finals
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
