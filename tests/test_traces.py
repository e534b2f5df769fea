"""Breathing traces. The expected values are those of the formulas that make the traces."""

import json
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.errors import Refusal
from dicomnode.motion.cycle import Cycle
from dicomnode.pipelines.traces import LARGEST_BYTES, read_trace
from tests.real_data import unpacked

pytestmark = pytest.mark.filterwarnings("error")

TIME = np.arange(0, 101, 0.04)
PHASE = (TIME + 2.5) / 4  # in cycles of 4 s: 25 end-inhales, and so 24 whole breaths
PERCENTS = np.arange(0, 100, 5)
UP = np.ones(1)


def cos4(phase):
    """The usual model of a breath, which rests longer at exhale."""
    return np.cos(np.pi * phase) ** 4


def skewed(phase):
    """Exhaling takes 65% of the cycle."""
    return np.abs(np.cos(np.pi * np.interp(phase % 1, [0, 0.65, 1], [0, 0.5, 1]))) ** 2


def noise(sd, shape=TIME.shape):
    return np.random.default_rng(0).normal(0, sd, shape)


def states(cycle, part="diaphragm"):
    return np.array([getattr(cycle.state_at(percent), part) for percent in PERCENTS])


def is_cos4(cycle):
    assert states(cycle) == pytest.approx(cos4(PERCENTS / 100), abs=0.03)
    assert cycle.facts["period_s"] == pytest.approx(4, abs=0.02)
    assert cycle.facts["amplitude"] == pytest.approx(10, rel=0.03)
    assert cycle.reach == pytest.approx((0, 1), abs=0.05)


def test_the_sinusoid_is_symmetric_and_has_no_variability():
    cycle = Cycle.sinusoid()
    assert [cycle.state_at(p) for p in (0, 25, 50, 100 / 3, -50)] == [(s, s) for s in (1, 0.5, 0, 0.25, 0)]
    assert all(cycle.state_at(100 * k / 17) == cycle.state_at(100 - 100 * k / 17) for k in range(17))
    assert (cycle.reach, cycle.facts, cycle.notes) == ((0, 1), {}, ())


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("every", [1, 3])
def test_the_mean_cycle_is_found_either_way_up_under_noise_and_drift(sign, every):
    marker = sign * (10 * cos4(PHASE) + 0.05 * TIME + noise(0.1))
    cycle = Cycle.from_trace(TIME[::every], marker[::every])
    is_cos4(cycle)
    assert cycle.state_at(0) == cycle.state_at(300) == (1, 1)
    assert (cycle.facts["inhale_direction"], cycle.facts["inhale_direction_from"]) == ([sign], "shape")
    assert (cycle.facts["breaths_used"], cycle.facts["samples_left_out"]) == (24, 0)
    assert "rests longer" in cycle.notes[0]
    assert json.loads(json.dumps(cycle.facts, allow_nan=False)) == cycle.facts


def test_the_limbs_keep_their_different_lengths():
    cycle = Cycle.from_trace(TIME, skewed(PHASE), inhale=UP)
    assert states(cycle) == pytest.approx(skewed(PERCENTS / 100), abs=0.04)
    assert cycle.facts["end_exhale_percent"] == pytest.approx(65, abs=2)


def test_variability_is_that_of_the_breaths_and_not_of_the_drift():
    random = np.random.default_rng(1)
    depths, periods = random.normal(1, 0.15, 201), random.normal(4, 0.4, 200)
    time = np.arange(0, periods.sum(), 0.1)
    phase = np.interp(time, np.r_[0, periods.cumsum()], np.arange(201))
    cycle = Cycle.from_trace(time, depths[phase.round().astype(int)] * cos4(phase) + time / 200)
    assert cycle.reach == pytest.approx((0, np.percentile(depths, 97.5) / depths.mean()), abs=0.03)
    assert cycle.facts["amplitude_cv"] == pytest.approx(depths.std() / depths.mean(), abs=0.01)
    assert cycle.facts["period_sd_s"] == pytest.approx(periods.std(), abs=0.03)


def test_irregular_breathing_is_noted():
    depths = np.array([0.6, 1.0, 1.4])[PHASE.round().astype(int) % 3]
    assert any("irregular" in note for note in Cycle.from_trace(TIME, depths * cos4(PHASE)).notes)


@pytest.mark.parametrize(("apart", "lag"), [(0, 0), (6, 6), (-6, 6), (18, 10)])
def test_the_wall_lags_by_the_opening_of_the_loop(apart, lag):
    marker = np.column_stack([cos4(PHASE), 0 * TIME, cos4(PHASE - apart / 100)]) * 10 + 50
    cycle = Cycle.from_trace(TIME, marker, inhale=np.array([0, 0, 1]))
    assert cycle.facts["wall_lag_percent"] == pytest.approx(lag, abs=0.2)
    assert cycle.state_at(25 + lag).wall == pytest.approx(cycle.state_at(25).diaphragm, abs=0.01)
    assert any("capped" in note for note in cycle.notes) == (apart > 10)


def test_a_sine_needs_no_direction():
    cycle = Cycle.from_trace(TIME, np.sin(2 * np.pi * PHASE) + noise(0.02))
    assert states(cycle) == pytest.approx(states(Cycle.sinusoid()), abs=0.03)
    assert cycle.facts["inhale_direction_from"] == "symmetry"


@pytest.mark.parametrize("marker", [skewed(PHASE), np.cos(np.pi * PHASE) ** 2 * (1 + 0.3 * (PHASE.round() % 5 == 0))])
def test_a_direction_that_matters_is_not_guessed(marker):
    with pytest.raises(Refusal, match="inhale_up"):
        Cycle.from_trace(TIME, marker)


def test_a_stated_direction_wins_over_the_shape_with_a_note():
    cycle = Cycle.from_trace(TIME, cos4(PHASE), inhale=-UP)
    assert cycle.state_at(25).diaphragm == pytest.approx(0.75, abs=0.03)
    assert "unusual" in cycle.notes[0]


def test_single_bad_samples_cost_no_breath():
    time, marker = TIME.copy(), 10 * cos4(PHASE) + noise(0.05)
    marker[[100, 333, 334, 900, 1500]] = np.nan, 60, 55, -9999, np.inf
    time[[500, 700, 1200, 1800]] = time[499], 0.3, 1e12, np.nan
    cycle = Cycle.from_trace(time, marker)
    is_cos4(cycle)
    assert (cycle.facts["samples_left_out"], cycle.facts["breaths_used"]) == (9, 24)


@pytest.mark.parametrize("filler", [np.nan, 0.0, -9999.0, "last"])
def test_a_breath_with_a_dropout_is_not_used(filler):
    marker = 100 + 10 * cos4(PHASE) + noise(0.05)
    marker[1050:1080] = marker[1049] if filler == "last" else filler
    cycle = Cycle.from_trace(TIME, marker)
    is_cos4(cycle)
    assert (cycle.facts["breaths_used"], cycle.facts["breaths_left_out_for"]) == (23, {"gap": 1})


def test_rows_of_zeros_are_a_lost_marker_only_where_it_jumps_to_them():
    marker = np.outer(10 * cos4(PHASE), [0.6, 0, 0.8]).round(1)
    assert Cycle.from_trace(TIME, marker).facts["samples_left_out"] == 0
    marker += 40 + noise(0.02, marker.shape)
    marker[[0, 300, 301, *range(1050, 1080)]] = 0
    facts = Cycle.from_trace(TIME, marker).facts
    assert (facts["samples_left_out"], facts["breaths_left_out_for"]) == (33, {"gap": 1})


@pytest.mark.parametrize(("rate", "period"), [(2.5, 4), (25, 1.3), (25, 12), (500, 3)])
def test_slow_and_fast_breathing_and_sampling(rate, period):
    time = np.arange(0, 25 * period, 1 / rate)
    facts = Cycle.from_trace(time, cos4(time / period + 0.3) + noise(0.01, time.shape)).facts
    assert (facts["period_s"], facts["amplitude"]) == pytest.approx((period, 1), rel=0.03)


@pytest.mark.parametrize("start", [41.5, 43.5], ids=["inhale", "exhale"])
def test_a_breath_hold_is_left_out(start):
    cycle = Cycle.from_trace(TIME, 10 * cos4(PHASE - np.clip(TIME - start, 0, 16) / 4) + noise(0.05))
    is_cos4(cycle)
    assert cycle.facts["breaths_left_out"] >= 1


def test_a_cough_is_left_out():
    cough = 12 * np.exp(-(((TIME - 43) / 0.5) ** 2)) * np.sin(4 * np.pi * TIME)
    cycle = Cycle.from_trace(TIME, 10 * cos4(PHASE) + cough + noise(0.05))
    is_cos4(cycle)
    assert 22 <= cycle.facts["breaths_used"] <= 23


@pytest.mark.parametrize(
    ("time", "marker", "cause"),
    [
        (TIME, 0 * TIME + 3, "flat"),
        (TIME, noise(1), "noise"),
        (TIME, noise(1).cumsum(), "resemble"),
        (TIME, np.convolve(noise(1), np.hanning(40), "same"), "resemble"),
        (TIME, np.minimum(TIME, 50) ** 2, "Too few"),
        (TIME, np.nan * TIME, "Only 0 of"),
        (TIME[:400], cos4(PHASE[:400]), "Too few"),
        (TIME, np.where(PHASE % 1 < 0.75, cos4(PHASE), np.nan), "gaps"),
        (TIME * 5, cos4(PHASE), "period is 20 s"),
        (TIME.round(), cos4(PHASE), "1 s apart"),
        (np.arange(20000) * 0.4, cos4(np.arange(20000) / 10), "2 hours"),
    ],
)
def test_what_is_not_breathing_is_refused(time, marker, cause):
    with pytest.raises(Refusal, match=cause):
        Cycle.from_trace(time, marker, inhale=UP)


def table(header, row, marker=None):
    marker = 10 * cos4(PHASE) if marker is None else marker
    rows = [
        row.format(
            n=n,
            t=f"{t:.2f}",
            ms=round(1000 * t),
            a=f"{a:.3f}",
            cm=f"{-a / 10:.4f}",
            phase=f"{2 * np.pi * (phase % 1):.4f}",
            clock=str(np.datetime64("2024-03-01T23:59:30") + np.timedelta64(round(1000 * t), "ms")),
            mark="Z" if n % 100 == 38 else "P" if n % 100 == 88 else "",
        )
        for n, (t, a, phase) in enumerate(zip(TIME, marker, PHASE, strict=True))
    ]
    return "\r\n".join([header, *rows, ""])


@pytest.fixture
def read(tmp_path):
    def written(content, patient_id=""):
        (tmp_path / "Doe.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(tmp_path / "Doe.txt", patient_id)

    return written


@pytest.mark.parametrize(
    ("header", "row", "mark", "encoding"),
    [
        ("time,amplitude", "{t},{a}", ".", "utf-8-sig"),
        ("", "{t},{a}", ".", "ascii"),
        ("", "{n} {ms} {a} {phase} 0", ".", "ascii"),
        ("Müller;Jörg\r\n\r\nZeit [ms];Höhe", "{ms};{a}", ",", "cp1252"),
        ("Time\tPhase\tResp\r\ns\trad\tmm", "{t}\t{phase}\t{a}", ",", "utf-16"),
        ('"t","belt"', '"{t}","{a}"', ",", "utf-8"),
        ("frame,clock,pulse,position", "{n},{clock},{cm},{a}", ".", "utf-8"),
        ("sep=;\r\nt;belt", "{t};{a}", ",", "utf-8-sig"),
        ("t|belt", "{t}|{a}", ".", "utf-16-le"),
        ("呼吸　波形\r\ntime,resp", "{t},{a}", ".", "cp932"),
        ("Frame;Timestamp;x;y;z", "{n};{ms};-490;4;{a}", ",", "utf-8"),
    ],
)
def test_a_csv_is_read_as_people_save_it(read, header, row, mark, encoding):
    is_cos4(read(table(header, row).replace(".", mark).encode(encoding)))


def test_a_title_gives_the_direction_and_the_unit(read):
    cycle = read(table("time_s,belt inhale_down (cm)", "{t},{cm}", 10 * skewed(PHASE)))
    assert cycle.facts["end_exhale_percent"] == pytest.approx(65, abs=2)
    assert (cycle.facts["amplitude"], cycle.facts["amplitude_unit"]) == (pytest.approx(1, rel=0.02), "cm")


def test_flags_blanks_and_trailing_zeros_are_left_out(read):
    lines = table("time,amplitude,valid", "{t},{a},1").splitlines()
    lines[101:104] = "4.00,0.3,0", "4.04,,1", "4.08,#N/A,1"
    assert read("\n".join([*lines, "0,0,1", "0,0,1", ",,"])).facts["samples_left_out"] == 5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "too few rows"),
        (bytes(range(256)) * 50, "too few rows"),
        (table("amplitude", "{a}"), "too few rows"),
        (table("frame,amplitude", "{n},{a}"), "no column of rising times"),
        (table("time,phase", "{t},{phase}"), "no column of numbers"),
        (table("time,belt,chest", "{t},{a},{cm}"), "any of columns 2, 3"),
        (table("", "{n}0,{ms},{a}"), "any of columns 1, 2"),
        (table("t,x1,z1,x2,z2", "{t},{a},{a},{a},{a}"), "more than one marker"),
        (table("t,x (mm),z (cm)", "{t},{a},{cm}"), "differ in their unit"),
        (table("t,x inhale_up,z", "{t},1,{a}"), "not on the main motion"),
        (table("time,amplitude", "{t},{a}").replace(".", ","), "Line 2 .* decimal commas"),
        (table("time_s,amplitude", "{ms},{a}"), "40 s apart"),
        (table("time,amplitude,frame", "{t},{a} mm,{n}"), "Column 2 .* not plain numbers"),
        (table("time,amplitude", "{t},{a}").replace("\n90.00,", '\n90.00,"'), "Line 2252 .* quotation"),
        (b"PK\x03\x04", "workbook"),
        ("[Header]\nVersion=1.6\n", r"no \[Data\]"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_an_unclear_file_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(Refusal, match=cause):
        read(content)


def test_a_coordinate_without_numbers_is_noted(read):
    assert "no numbers in columns 4" in read(table("t,x,y,z", "{t},{a},1,")).notes[0]


@given(st.lists(st.text('0123456789.,;:\t "-eZ', max_size=12), max_size=4), st.sampled_from(["", "[Data]", "t,x,y"]))
def test_any_rows_give_a_cycle_or_a_refusal(tmp_path_factory, rows, header):
    path = tmp_path_factory.getbasetemp() / "trace.csv"
    path.write_text("\n".join([header, *rows, *(f"{k},{row}" for k in range(15) for row in rows)]))
    with suppress(Refusal):
        assert read_trace(path, "").facts["breaths_used"] >= 5


def test_a_missing_or_oversized_file_is_refused(read, tmp_path):
    with pytest.raises(Refusal, match="No such file"):
        read_trace(tmp_path / "none.csv", "")
    with pytest.raises(Refusal, match="20 MiB"):
        read(bytes(LARGEST_BYTES + 1))


def vxp(
    layout="amplitude,phase,timestamp,validflag,ttlin,mark,ttlout",
    row="{cm},{phase},{ms},0,0,{mark},0",
    patient="RT4711",
    scale=10,
    marker=None,
):
    keys = (
        f"Version=1.6\r\nData_layout={layout}\r\nPatient_ID={patient}\r\nSamples_per_second=25\r\nScale_factor={scale}"
    )
    return table(f"[Header]\r\n{keys}\r\n[Data]", row, marker)


@pytest.mark.parametrize(
    ("layout", "row"),
    [
        ("amplitude,phase,timestamp,validflag,ttlin,mark,ttlout", "{cm},{phase},{ms},0,0,{mark},0"),
        ("amplitude,phase,timestamp,validflag,ttlin,mark", "{cm},{phase},{ms},0,0,"),
        ("timestamp,mark,amplitude", "{ms},{mark},{cm}"),
    ],
)
def test_a_vxp_takes_its_direction_from_its_marks_or_its_phase(read, layout, row):
    cycle = read(vxp(layout, row, marker=10 * skewed(PHASE)), "RT4711")
    assert states(cycle) == pytest.approx(skewed(PERCENTS / 100), abs=0.04)
    assert (cycle.facts["amplitude"], cycle.facts["amplitude_unit"]) == (pytest.approx(10, rel=0.02), "mm")
    assert (cycle.facts["inhale_direction"], cycle.notes) == ([-1], ())


def test_marks_that_fit_neither_end_are_refused(read):
    with pytest.raises(Refusal, match="marks of phase 0"):
        read(vxp(marker=10 * cos4(PHASE * 0.77)))


def test_a_negative_flag_is_an_invalid_sample(read):
    assert read(vxp().replace(",4000,0,", ",4000,-1,").replace(",8000,0,", ",8000,2,")).facts["samples_left_out"] == 1


def test_a_header_that_does_not_fit_the_data_is_noted(read):
    cycle = read(vxp(scale=1000).replace("second=25", "second=10"), "RT4711")
    assert (cycle.facts["amplitude"], cycle.facts["amplitude_unit"]) == (pytest.approx(1, rel=0.02), None)
    assert "Scale_factor" in cycle.notes[0] and "Samples_per_second" in cycle.notes[1]


def test_another_patients_trace_is_refused_without_naming_anyone(read):
    with pytest.raises(Refusal, match="Patient_ID") as refusal:
        read(vxp(), "RT0815")
    unchecked = read(vxp(), "")
    assert "no patient ID" in unchecked.notes[0]
    assert not any(word in f"{refusal.value}{unchecked}" for word in ("RT4711", "RT0815", "Doe"))


def test_an_id_in_a_windows_code_page_is_matched(read):
    is_cos4(read(vxp(patient="Ö1").encode("cp1252"), "Ö1"))
    with pytest.raises(Refusal, match="Patient_ID"):
        read(vxp(patient="Ä1").encode("cp1252"), "Ö1")


@cache
def real_traces():
    found = {}
    for path in sorted(unpacked("traces").glob("*.csv")):
        try:
            found[path.name[6:16]] = read_trace(path, "")
        except Refusal as refusal:
            found[path.name[6:16]] = str(refusal)
    return found


def test_no_real_trace_is_read_upside_down():
    """In every recording the abdomen rests at its lowest z, and the three markers rise together."""
    cycles = [cycle for cycle in real_traces().values() if isinstance(cycle, Cycle)]
    assert len(cycles) >= 20
    assert all(cycle.facts["inhale_direction"][2] > 0.4 for cycle in cycles)
    assert all(45 < cycle.facts["end_exhale_percent"] < 70 for cycle in cycles)


@pytest.mark.parametrize("recording", ["101522", "101541", "111055", "181211", "181220"])
def test_three_markers_on_one_quiet_volunteer_agree(recording):
    cycles = [cycle for name, cycle in real_traces().items() if name.startswith(recording)]
    assert len(cycles) == 3
    assert np.ptp([cycle.facts["period_s"] for cycle in cycles]) < 0.25
    assert np.ptp([states(cycle) for cycle in cycles], axis=0).max() < 0.2


def test_a_real_chest_marker_without_a_dwell_works_once_its_direction_is_named(read):
    assert "inhale_up" in real_traces()["101534-UCC"]
    (path,) = unpacked("traces").glob("*101534-UCC*")
    chest, abdomen = read(path.read_text().replace('"z"', '"z inhale_up"')), real_traces()["101534-LAC"]
    assert chest.facts["period_s"] == pytest.approx(abdomen.facts["period_s"], abs=0.05)
