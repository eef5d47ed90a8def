import gc

import pytest

from schedulers.measuring.garbage import collector_paused


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_is_off_inside_and_as_it_was_after_an_error(was_on, request):
    request.addfinalizer(gc.enable)
    (gc.enable if was_on else gc.disable)()
    with pytest.raises(RuntimeError, match="on: False"), collector_paused():
        raise RuntimeError(f"on: {gc.isenabled()}")
    assert gc.isenabled() == was_on
