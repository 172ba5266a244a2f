"""What the performance suite needs of a run: its baselines, its events and its soak time."""

import pytest

from harness.config.baselines import Baselines, load_baselines
from harness.plugin.session import ending_the_run, kind_of, session

BASELINES = pytest.StashKey[Baselines]()


def pytest_configure(config: pytest.Config) -> None:
    with ending_the_run():
        config.stash[BASELINES] = load_baselines(session(config).options.baseline)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    seconds = session(config).options.soak
    for item in items:
        if seconds and item.get_closest_marker("soak") and (kind := kind_of(item)):
            item.add_marker(pytest.mark.time_limit(seconds + kind.timeouts.check))


@pytest.fixture
def baselines(request: pytest.FixtureRequest) -> Baselines:
    """The figures of the baseline file."""
    return request.config.stash[BASELINES]
