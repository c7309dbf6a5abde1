"""A pytest plugin that tests only the best kernel set. Emulation is slow, and older processors cover the others."""

import pytest

from edgeinfer import _core


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    best = _core.kernel_sets()[-1]

    def uses_best_kernels(item: pytest.Item) -> bool:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return bool(parameters.get("kernels", best).name == best.name)

    items[:] = filter(uses_best_kernels, items)
