import pytest

INTERPRETED = pytest.mark.cpu_platform("the interpreter")


@pytest.fixture(
    autouse=True, params=["always", pytest.param("auto", marks=pytest.mark.cpu_platform("the interpreter"))]
)
def each_policy(request, policy):
    """Users' views and writes mostly run under the default policy."""
    policy(request.param)
