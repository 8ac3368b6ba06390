import pytest


@pytest.fixture(autouse=True)
def _all_on_deepspeed(on_deepspeed):
    pass
