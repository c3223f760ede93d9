import pytest

from robostage.core.prefetch import prefetch


def test_results_come_in_order_with_bounded_reading_ahead():
    drawn = []
    results = prefetch(lambda number: 60 // (5 - number), (drawn.append(n) or n for n in range(99)), workers=3, ahead=2)
    assert (next(results), drawn) == (12, [0, 1, 2])
    assert [next(results) for _ in range(4)] == [15, 20, 30, 60]
    with pytest.raises(ZeroDivisionError):
        next(results)
