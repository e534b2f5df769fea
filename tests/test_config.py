import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dicomnode.errors import Refusal
from dicomnode.node.config import Config, load_config
from dicomnode.node.sections import Destination
from tests.real_data import ROOT

EXAMPLE = ROOT / "storescp_config/dicomnode.toml"
ROUTE = '[[routes]]\npipeline = "accumulate"\n'
PACS = '[[destinations]]\nae_title = "A"\nhost = "a"\nport = 1\n'
PEER = '[[peers]]\nae_title = "B"\naddress = "127.0.0.1"\n'
WEB = '[[destinations]]\nae_title = "A"\nurl = "https://a/web"\n'
TLS = '[tls]\ncertificate = "a"\nkey = "b"\nauthorities = "c"\n'


def test_the_example_has_every_key_and_its_comments_give_the_true_defaults(tmp_path):
    uncommented = re.sub(r"(?m)^#(?=\w)", "", EXAMPLE.read_text())
    (tmp_path / "all.toml").write_text(uncommented)
    full, example = load_config(tmp_path / "all.toml"), load_config(EXAMPLE)
    (tmp_path / "more.toml").write_text(re.sub(r"(?m)^##?(?=[\w\[])", "", EXAMPLE.read_text()))
    more = load_config(tmp_path / "more.toml")
    for tables in (
        [more],
        [more.tls],
        [more.web],
        [more.webhook],
        [more.monitoring],
        [more.retention],
        more.peers,
        more.sources,
        more.destinations,
        more.routes,
    ):
        assert set().union(*(table.model_fields_set for table in tables)) == set(type(tables[0]).model_fields)
    assert full.folder == example.folder
    assert full.model_dump(exclude={"data_dir"}) == example.model_dump(exclude={"data_dir"})


def test_options_win_over_the_file_whose_paths_start_from_its_folder(tmp_path):
    (tmp_path / "node.toml").write_text('port = 104\ndata_dir = "data"')
    config = load_config(tmp_path / "node.toml", ["PACS@pacs.example:4242"], port=105, quiet_seconds=None)
    assert (config.port, config.quiet_seconds, config.folder) == (105, 30, tmp_path / "data")
    assert config.destinations == (Destination(ae_title="PACS", host="pacs.example", port=4242),)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("quiet_second = 5", "quiet_second"),
        ("port = ", "TOML"),
        ('ae_title = "MORE_THAN_SIXTEEN_LETTERS"', "1 to 16 ASCII"),
        ('host = "0.0.0.0"', "peers"),
        ('[web]\nhost = "0.0.0.0"', "unencrypted"),
        ('[[routes]]\npipeline = "synthesize"\ngoals = "a.txt"', "route for accumulate"),
        ('[[destinations]]\nae_title = "A"\nhost = "a"\nport = 1\nextras = ["low"]', "'bounds', 'eqd2', 'bed'"),
        ('[[routes]]\npipeline = "accumulate"\ndestinations = ["PACS"]', "not among the"),
        ('[[routes]]\npipeline = "accumulate"\ntags = { Modalty = "CT" }', "Modalty"),
        ('[[routes]]\npipeline = "accumulate"\nsettings = { delivered = 5 }', "one patient's"),
        ("quiet_second = 5", "nearest is quiet_seconds"),
        ("port = 104\nquiet_seconds = 2,5", "Line 2 .* decimal point"),
        ('quiet_seconds = "2,5"', "quiet_seconds must be a number"),
        ("quiet_seconds = 30 s", "without its unit"),
        ("port = true", "port must be a number"),
        (ROUTE + "settings = { fractions = true }", "routes #1.settings.fractions must be a number"),
        ('[[peers]]\nae_title = "A"\naddress = 0', "address must be .* text"),
        ("ae_title = “NODE”", "curly quotes"),
        ("ae_title = NODE", "in quotes"),
        ("host = 127.0.0.1", "in quotes"),
        (PACS + "probability_maps = False", "lower case"),
        (r'data_dir = "C:\temp\new"', "backslash"),
        (r'data_dir = "C:\Users\me"', "Line 1 .* backslash"),
        (r"data_dir = 'D:\dicom'", "Windows path"),
        ('data_dir = "D:/dicom"', "Windows path"),
        ('data_dir = "$HOME/dicom"', "not expanded"),
        ('data_dir = "~nobody_at_all/dicom"', "unknown user"),
        (PACS + "quiet_seconds = 5", "destinations #1.quiet_seconds is in the wrong table. It belongs at the top"),
        (PACS + "port = 104", "Line 5 .* before the first"),
        (ROUTE + "[routes.settings.alpha_beta]\nCord = 2\nquiet_seconds = 5", "quiet_seconds is in the wrong table"),
        (ROUTE + "fractions = 5", r"below \[routes.settings\]"),
        (ROUTE + "[routes.settings]\nphases = 8", "phases has no effect on accumulate"),
        (ROUTE + "settings.alpha_beta = { Spinal Cord = 2 }", "key with spaces"),
        (2 * PACS.replace("[[", "[").replace("]]", "]"), "Line 5 .* double brackets"),
        (PACS + PACS.replace("dest", "Dest"), "two spellings"),
        (PACS.replace('"a"', '"pacs:104"'), "destinations #1.host: .* the port as"),
        ('[[peers]]\nae_title = "A"\naddress = "0.0.0.0/0"', "no machine in particular"),
        ('[[peers]]\nae_title = "A"\naddress = "pacs.example"', "neither an IP address nor a subnet"),
        (PEER + PACS.replace("destinations", "sources"), "source A .* among the"),
        (PACS + "tls = true", r"needs the node's certificate in \[tls\]"),
        (TLS + PEER + "tls = false", "needs a plain_port"),
        (TLS + WEB.replace("https", "http"), "not encrypted"),
        (WEB.replace("//", "//me:secret@"), "without a login"),
        (WEB + "port = 104", "either a host and a port, or a url"),
        ('[[destinations]]\nae_title = "A"\nhost = "a"', "its host and port"),
        (PACS + 'kinds = ["CT"]\nextras = ["bed"]', "add RTDOSE"),
        (PACS + 'kinds = ["MR"]', "'ct', 'rtstruct'"),
        ("port = 9112\n[monitoring]", "must differ"),
        (PACS + "kinds = []", "would get nothing"),
        ("compute = false", "workers must compute"),
        ("[retention]\ndays = 1\nabandoned_days = 7", "greater than or equal to 90"),
        ('cbct_sources = "A, B"', "must be a list"),
        ("port = 1\n# Büro".encode("cp1252"), "Line 2 .* Save it as UTF-8"),
        ("port = 1".encode("utf-16"), "Save it as UTF-8"),
        pytest.param("a = " + "[" * 5000, "too deep", id="deep"),
        pytest.param("#" * (2**20 + 1), "1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, cause):
    (tmp_path / "node.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(Refusal, match=cause):
        load_config(tmp_path / "node.toml")


@pytest.mark.parametrize("line", ['"mysql://me:secret@db/node"', "postgresql://me:secret@db/node", '"me:secret@db"'])
def test_a_faulty_database_url_is_refused_without_its_password(tmp_path, line):
    (tmp_path / "node.toml").write_text(f"database = {line}")
    with pytest.raises(Refusal, match="database") as refused:
        load_config(tmp_path / "node.toml")
    assert "secret" not in str(refused.value)


def test_letter_case_counts_only_in_names(tmp_path):
    typed = """\ufeffAE_Title = "Node"
        Quiet-Seconds = 2.5
        [Destinations]
        AE_TITLE = "Pacs"
        Host = "::1"
        Port = "104"
        Extras = ["EQD2"]
        [[Routes]]
        Pipeline = "Accumulate"
        Tags = { imagetype = 'ORIGINAL\\P*' }
        Settings = { Sampler = "Laplace", Alpha_Beta = { "Spinal Cord" = 2 } }
        [[Routes]]
        Pipeline = "SYNTHESIZE"
        Settings.Model = "Population"
    """
    (tmp_path / "node.toml").write_bytes(typed.replace("\n", "\r\n").encode())
    config = load_config(tmp_path / "node.toml")
    assert (config.ae_title, config.quiet_seconds) == ("Node", 2.5)
    assert config.destinations == (Destination(ae_title="Pacs", host="::1", port=104, extras=("eqd2",)),)
    first, second = config.routes
    assert (first.pipeline, first.tags) == ("accumulate", {"ImageType": "ORIGINAL\\P*"})
    assert (first.settings.sampler, first.settings.alpha_beta) == ("laplace", {"Spinal Cord": 2})
    assert (second.pipeline, second.settings.model) == ("synthesize", "population")


KEYS = st.sampled_from([*Config.model_fields, "pipeline", "tags", "settings", "settings.model", "tags.Modality"])
VALUES = st.recursive(st.booleans() | st.integers() | st.floats() | st.text(max_size=8), st.lists, max_leaves=3)
LINES = st.builds("{} = {}".format, KEYS, VALUES.map(json.dumps)) | st.sampled_from([ROUTE, PACS, "[peers]"])


@settings(max_examples=100)
@given(st.lists(LINES, max_size=3).map("\n".join) | st.text())
def test_any_text_gives_a_configuration_or_a_refusal(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "node.toml"
    path.write_bytes(text.encode())
    with suppress(Refusal):
        assert load_config(path, ["B@b:1"]).folder.is_absolute()
