import pytest

from dynorig_components.manifests.tenancy import quantity


@pytest.mark.parametrize(
    ("text", "amount"),
    [("1Pi", 2**50), (".5", 0.5), ("1e-3", 0.001), ("2E3", 2000), ("1E", 1e18), ("250m", 0.25), ("+4.", 4), (8, 8)],
)
def test_every_spelling_of_a_quantity_is_read(text, amount):
    assert quantity(text) == amount


@pytest.mark.parametrize("text", ["", ".", "-1", "1GB", "1K", "nan", "9" * 19])
def test_what_is_no_amount_is_none(text):
    assert quantity(text) is None
