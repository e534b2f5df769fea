import pytest
from pydicom.pixels import get_decoder

from dicomnode.dicom.pixels import DECODERS
from tests.conformance import GENERATED, PAGES, regenerated


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_tables_are_the_codes(page):
    assert GENERATED.search(page.read_text("utf-8"))
    assert page.read_text("utf-8") == regenerated(page), "Run `python -m tests.conformance`."


def test_every_syntax_that_is_said_to_be_decoded_has_its_decoder():
    for syntax, plugin in DECODERS.items():
        decoder = get_decoder(syntax)
        assert plugin in decoder.available_plugins if plugin else decoder.is_native
