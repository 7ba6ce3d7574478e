import pytest
import transformers


@pytest.fixture(autouse=True)
def _seeded():
    transformers.set_seed(0)


@pytest.fixture(params=["apply", "paste"])
def how(request):
    """Each way to make a fix."""
    return request.param
