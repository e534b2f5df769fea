import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dicomnode.errors import Refusal
from dicomnode.node.catalog import Base, Catalog


def test_the_migrations_build_exactly_the_tables_that_the_code_uses(tmp_path):
    with Catalog(tmp_path, create=True).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_newer_versions_data_is_refused(tmp_path):
    with Catalog(tmp_path, create=True).engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(Refusal, match="newer dicomnode"):
        Catalog(tmp_path, create=True)


def test_status_of_a_folder_that_no_node_has_used_is_refused(cli, tmp_path):
    assert "No node has used" in cli("status", "--data-dir", tmp_path).refusal
    assert list(tmp_path.iterdir()) == []
