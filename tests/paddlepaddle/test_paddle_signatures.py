"""Argument names, order and defaults are those of Transformer Engine 1.13."""

import operator

import pytest
from paddle_harness import ON_ONE_WORKER, ng

from support.paddle_signatures import SIGNATURES, assert_signature

pytestmark = ON_ONE_WORKER


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert_signature(operator.attrgetter(name)(ng), name)
