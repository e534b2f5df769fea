from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dicomnode.errors import Refusal
from dicomnode.pipelines.points import LARGEST_BYTES, read_points


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("points") / "points.csv"

    def written(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_points(path).tolist()

    return written


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Name\tX\tY\tZ\r\nLäsion\t1,125\t-2,5\t1030\r\n", "utf-16"),
        ("sep=;\r\nPunkte für Müller\r\n;;;\r\nName;x [mm];y [mm];z [mm]\r\nä;1,125;-2,5;1.030,0", "cp1252"),
        ('x,y,z,note\rmm,mm,mm\r"1,125","\N{MINUS SIGN}2,5",1030,"two\rlines, 2"\r', "utf-8-sig"),
        ("x,y,z,diameter (cm),name\n1.125,-2.5,1030,3,RAS", "utf-8"),
        ("x in mm,y in mm,z in mm,x (cm),x pos\n1.125,-2.5,1030,0.1,7", "utf-8"),
        ("From RAS in cm\nx_mm_lps,y_mm_lps,z_mm_lps\n1.125,-2.5,1.03E+03", "utf-8"),
        ("# CoordinateSystem = LPS\n# columns = id,x,y,z\n1,1.125,-2.5,1030", "utf-8"),
    ],
)
def test_points_are_read_as_people_save_them(read, text, encoding):
    assert read(text, encoding) == [[1.125, -2.5, 1030]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x (cm),y (cm),z (cm)\n1,2,3", "Line 1 .* 'cm'"),
        ("x (in),y (in),z (in)\n1,2,3", "no header"),
        ("-x,-y,z\n1,2,3", "no header"),
        ("x_ras,y_ras,z_ras\n1,2,3", "'RAS'.* negate x and y"),
        ("Landmarks in cm\nx,y,z\n1,2,3", "Line 1 .* 'cm'"),
        ("Landmarks (RAS)\nx (mm),y (mm),z (mm)\n1,2,3", "'RAS'"),
        ("# CoordinateSystem = 0\n# columns = id,x,y,z\n1,1,2,3", "'RAS'"),
        ("x,y,z,(cm)\n1,2,3", "'cm'"),
        ("x,y,z\ncm,cm,cm\n1,2,3", "Line 2 .* 'cm'"),
        ("x,y,z,unit\n1,2,3,mm\n1,2,3,cm", "Line 3 .* 'cm'"),
        ("x;y;z\n1,234;2;3", "line 2 .* decimals or thousands"),
        ("x;y;z\n1,234;2.5;3", "decimals or thousands"),
        ("x;y;z\n1,5;2;3\n1.234;2;3", "line 3 .* decimals or thousands"),
        ("x,y,z,,\n1,5,2,3,", "decimal commas"),
        ("x,y,z\n1_0,2,3", "Line 2"),
        ("name,x,y,z\na,1,2,3\nb,1,2,3\nTotal,2,4,6", "Line 4 .* total"),
        ('x,y,z,note\n1,2,3,"\n4,5,6,"\n7,8,9,', "Line 2 .* quotation"),
        ('x,y,z,note\n1,2,3,"open\n4,5,6', "Line 2 .* quotation"),
    ],
)
def test_what_may_not_be_lps_millimetres_is_refused(read, text, cause):
    with pytest.raises(Refusal, match=cause):
        read(text)


def test_an_oversized_file_is_refused(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(LARGEST_BYTES + 1)
    with pytest.raises(Refusal, match="50 MiB"):
        read_points(tmp_path / "large.csv")


@given(
    st.lists(st.lists(st.integers(-999_999, 999_999), min_size=3, max_size=3), min_size=1, max_size=5),
    st.sampled_from([",.", ";.", ";,", "\t.", "\t,"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_written_points_are_read_back(read, hundredths, marks, encoding):
    rows = [marks[0].join(f"{value / 100:.2f}".replace(".", marks[1]) for value in row) for row in hundredths]
    assert read("\r\n".join([marks[0].join("xyz"), *rows]), encoding) == [[v / 100 for v in row] for row in hundredths]


@settings(max_examples=100)
@given(st.sampled_from(["", "x,y,z\n", "x;y;z;unit\n"]), st.text() | st.text('019.,;\n"-e \0'))
def test_any_text_gives_points_or_a_refusal(read, header, text):
    with suppress(Refusal):
        assert all(len(point) == 3 and max(map(abs, point)) < 1e4 for point in read(header + text))
