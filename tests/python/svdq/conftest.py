import pytest

from svdq_layers import usable_route


@pytest.fixture(autouse=True)
def _the_device_has_the_route(request):
    if {"device", "route"} <= set(request.fixturenames):
        usable_route(request.getfixturevalue("device"), request.getfixturevalue("route"))
