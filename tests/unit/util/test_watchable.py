import asyncio

import pytest

from gpunode.util.watchable import Watchable, until_any_is_set


@pytest.mark.parametrize("indexes", [[0], [1], [0, 1, 0]])
async def test_a_reader_of_several_values_wakes_in_the_next_turn(indexes):
    values = Watchable(0), Watchable(0)
    reader = asyncio.create_task(until_any_is_set(*values))
    await asyncio.sleep(0)

    for index in indexes:
        values[index].set(1)
    await asyncio.sleep(0)

    assert reader.done()
    assert reader.exception() is None


async def test_a_cancelled_reader_does_not_keep_the_next_one_waiting():
    value = Watchable(0)
    cancelled, reader = (asyncio.create_task(value.changed_from(0)) for _ in range(2))
    await asyncio.sleep(0)

    cancelled.cancel()
    value.set(1)

    assert await asyncio.wait_for(reader, 5) == 1
