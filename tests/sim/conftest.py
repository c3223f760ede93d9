import pytest

from robostage.sim import RendererError, check_renderer, make_env


@pytest.fixture(scope="session")
def renderer():
    try:
        return check_renderer()
    except RendererError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def envs():
    with make_env("lift", image_size=64) as lift, make_env("pick_place", image_size=64) as pick_place:
        yield {"lift": lift, "pick_place": pick_place}
