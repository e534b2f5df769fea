import re

import pytest

from dicomnode.errors import Refusal
from dicomnode.node.config import Config, Destination, load_config
from tests.real_data import ROOT

EXAMPLE = ROOT / "storescp_config/dicomnode.toml"


def test_the_example_has_every_key_and_its_comments_give_the_true_defaults(tmp_path):
    uncommented = re.sub(r"(?m)^#(?=\w)", "", EXAMPLE.read_text())
    (tmp_path / "all.toml").write_text(uncommented)
    full, example = load_config(tmp_path / "all.toml"), load_config(EXAMPLE)
    assert full.model_fields_set == set(Config.model_fields)
    assert full.destinations[0].model_fields_set == set(Destination.model_fields)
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
        ('[[destinations]]\nae_title = "A"\nhost = "a"\nport = 1\nextras = ["low"]', "'bounds', 'eqd2' or 'bed'"),
        ('[[routes]]\npipeline = "accumulate"\ndestinations = ["PACS"]', "not among the"),
        ('[[routes]]\npipeline = "accumulate"\ntags = { Modalty = "CT" }', "Modalty"),
        ('[[routes]]\npipeline = "accumulate"\nsettings = { delivered = 5 }', "one patient's"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, cause):
    (tmp_path / "node.toml").write_text(content)
    with pytest.raises(Refusal, match=cause):
        load_config(tmp_path / "node.toml")
