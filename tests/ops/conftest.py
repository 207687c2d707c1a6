import pytest

pytest.register_assert_rewrite("support.producers")


@pytest.fixture
def ng(device):
    """The C API, on each device."""
    from support.c_api import Api

    return Api(device)
