"""The short form of benchmarks/faults.py, with real processes and real registrations."""

import pytest

from tests.faults import fault_run, write_batches


@pytest.fixture(scope="module")
def course_and_outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    batches = write_batches(folder / "input", courses=1, days=3, thoraxes=0)
    return batches, fault_run(folder / "undisturbed", batches, 0)


def test_kills_on_sqlite_change_no_final_object(course_and_outcome, tmp_path):
    batches, undisturbed = course_and_outcome
    found = fault_run(tmp_path / "run", batches, kills=6, seed=0)
    assert found.finals == undisturbed.finals
    assert [fractions for _, fractions in found.finals.values()] == [{"planned": 30, "delivered": 3, "imaged": 3}]


def test_kills_on_postgresql_with_two_workers_change_no_final_object(course_and_outcome, database_server, tmp_path):
    batches, undisturbed = course_and_outcome
    assert fault_run(tmp_path / "run", batches, 6, 0, database_server).finals == undisturbed.finals
