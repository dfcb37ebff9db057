"""Signatures survive their two words, and different calls never share one."""

import itertools
import random

from allsum.collectives.signature import CHOICES, Signature
from allsum.runtime.dtypes import FLOAT32, resolve_dtype


def assert_round_trip(signature):
    words = signature.encode()
    assert all(0 <= word < 1 << 64 for word in words)
    assert Signature.decode(*words) == signature


def test_every_value_of_every_field_survives():
    *names, roots = CHOICES
    for fields in itertools.product(*names, (roots[0], roots[-1])):
        assert_round_trip(Signature(*fields, (3, 0, 1 << 20), (7, 1)))
    for root in roots:
        assert_round_trip(Signature(*(choices[-1] for choices in names), root, (), in_handler=bool(root % 2)))


def test_different_calls_have_different_words_and_texts():
    choose = random.Random(0)

    def numbers(most):
        return tuple(choose.getrandbits(choose.choice([0, 1, 2, 12, 30, 63])) for _ in range(choose.randrange(most)))

    dtypes = [FLOAT32, resolve_dtype("datetime64[s]"), resolve_dtype("datetime64[ms]")]
    calls = {(numbers(choose.choice([4, 20])), choose.choice(dtypes), numbers(4)) for _ in range(5000)}
    signatures = [Signature.of("all_gather", shape, dtype, details=details) for shape, dtype, details in calls]
    for signature in signatures:
        assert_round_trip(signature)
    assert len({each.encode() for each in signatures}) == len(set(map(str, signatures))) == len(calls)


def test_the_shapes_of_a_model_are_kept_whole():
    for shape in [(), (1 << 40,), (128256, 8192), (64, 128, 32768, 256), (2, 80, 16, 8, 4096, 128)]:
        assert Signature.of("all_reduce", shape, FLOAT32).shape == shape
