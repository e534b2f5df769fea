import alembic.command
import alembic.config
import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dicomnode.errors import Refusal
from dicomnode.node.catalog import Amplitude, Base, Catalog


def test_the_migrations_build_exactly_the_tables_that_the_code_uses(tmp_path):
    with Catalog(tmp_path, create=True).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_catalog_of_format_1_keeps_its_cases_and_takes_an_amplitude(cli, tmp_path):
    config = alembic.config.Config()
    config.set_main_option("script_location", "dicomnode.node:migrations")
    with sqlalchemy.create_engine(f"sqlite:///{tmp_path}/catalog.sqlite").begin() as connection:
        config.attributes["connection"] = connection
        alembic.command.upgrade(config, "0001")
        connection.exec_driver_sql("INSERT INTO patients VALUES ('P', 1.0, 1, 1, NULL)")
        connection.exec_driver_sql(
            "INSERT INTO cases VALUES ('c', 'P', 'synthesize', 'CT', 'held', 'Why', '', '{}', NULL, NULL)"
        )
    before = cli("status", "--data-dir", tmp_path, "--json").json
    assert cli("set-amplitude", "Q", "--surface-mm", 2, "--data-dir", tmp_path).status == 0
    assert cli("status", "--data-dir", tmp_path, "--json").json == before
    assert before["cases"][0]["reason"] == "Why"
    with Catalog(tmp_path).transaction() as session:
        assert session.get_one(Amplitude, "Q").surface_mm == 2


def test_a_newer_versions_data_is_refused(tmp_path):
    with Catalog(tmp_path, create=True).engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(Refusal, match="newer dicomnode"):
        Catalog(tmp_path, create=True)


def test_status_of_a_folder_that_no_node_has_used_is_refused(cli, tmp_path):
    assert "No node has used" in cli("status", "--data-dir", tmp_path).refusal
    assert list(tmp_path.iterdir()) == []
