import asyncio
from collections import Counter

from slurmtune_operator.ports import ConflictError
from slurmtune_operator.work_queue import WorkQueue


async def serve_until(queue, handle, done):
    serving = asyncio.create_task(queue.serve(handle, workers=4))
    await asyncio.wait_for(done.wait(), 60)
    serving.cancel()
    await asyncio.wait([serving])


def test_a_key_is_never_worked_on_twice_at_once_and_no_news_is_lost():
    queue, done, passes, active = WorkQueue(), asyncio.Event(), Counter(), set()
    overlaps = []

    async def handle(key):
        overlaps.extend(active & {key})
        active.add(key)
        passes[key] += 1
        for _ in range(3 * (passes[key] == 1)):
            queue.add(key)
            await asyncio.sleep(0)
        active.remove(key)
        if passes.total() == 4:
            done.set()

    for key in "abab":
        queue.add(key)
    asyncio.run(serve_until(queue, handle, done))
    assert (passes, overlaps) == ({"a": 2, "b": 2}, [])


def test_a_key_comes_back_after_an_error_a_wake_up_or_a_lost_lease():
    queue, done, script = WorkQueue(), asyncio.Event(), [ConflictError(), OSError(), 0.01, "hang", "finish"]

    async def handle(_):
        step = script.pop(0)
        if isinstance(step, Exception):
            raise step
        if isinstance(step, str):
            done.set()
            await asyncio.sleep(60)
        return step

    async def two_terms():
        queue.add("key")
        await serve_until(queue, handle, done)
        done.clear()
        await serve_until(queue, handle, done)

    asyncio.run(two_terms())
    assert script == []
