import os

from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Hypothesis also draws constants from the source that has been imported, so the examples depend on
# which tests run together. A property must hold for every example, and not only for these.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = 1
