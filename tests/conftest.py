import pytest
from hypothesis import HealthCheck, settings

import xljax

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=2000
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=80)
settings.load_profile("quick")


@pytest.fixture
def ir():
    """A new Ir whose main graph is entered."""
    program = xljax.Ir()
    with program.main_graph:
        yield program
