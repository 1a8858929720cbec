import pytest


@pytest.fixture(params=["titles_gguf", "codes_gguf"])
def gguf(request):
    return request.getfixturevalue(request.param)
