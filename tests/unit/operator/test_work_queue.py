import asyncio
from collections import Counter

from slurmtune_operator.ports import BusyError, ConflictError, Key
from slurmtune_operator.work_queue import WorkQueue


async def serve_until(queue, handle, done):
    serving = asyncio.create_task(queue.serve(handle, workers=4))
    await asyncio.wait_for(done.wait(), 60)
    serving.cancel()
    await asyncio.wait([serving])


def test_a_key_is_never_worked_on_twice_at_once_and_no_wake_up_is_lost():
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

    for name in "abab":
        queue.add(Key("default", name))
    asyncio.run(serve_until(queue, handle, done))
    assert (passes, overlaps) == ({Key("default", name): 2 for name in "ab"}, [])


def test_a_key_comes_back_after_an_error_a_wake_up_or_a_lost_lease():
    queue, done, script = (
        WorkQueue(),
        asyncio.Event(),
        [ConflictError(), OSError(), BusyError(0.01), 0.01, "hang", "finish"],
    )

    async def handle(_):
        step = script.pop(0)
        if isinstance(step, Exception):
            raise step
        if isinstance(step, str):
            done.set()
            await asyncio.sleep(60)
        return step

    async def two_terms():
        queue.add(Key("default", "run"))
        await serve_until(queue, handle, done)
        done.clear()
        await serve_until(queue, handle, done)

    asyncio.run(two_terms())
    assert script == []


def test_neither_a_flood_nor_a_slurm_that_hangs_holds_up_another_tenant():
    queue, done, order = WorkQueue(lambda key: "dead" if key.namespace == "stuck" else "live"), asyncio.Event(), []

    async def handle(key):
        if key.namespace == "stuck":
            await asyncio.sleep(600)
        order.append(key.namespace)
        if len(order) == 101:
            done.set()

    for namespace, count in (("stuck", 50), ("flood", 100), ("small", 1)):
        for number in range(count):
            queue.add(Key(namespace, str(number)))
    asyncio.run(serve_until(queue, handle, done))
    assert order.index("small") == 1
