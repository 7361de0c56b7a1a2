"""Park many sensors, wake them with signals, and print what that costs: many_sensors.py [N]."""

import asyncio
import resource
import sys
import tempfile
import time

from aioflow import DAG, Engine, task
from aioflow.sensors import SignalSensor

BATCHES = 100


@task
async def batch_names(params) -> list[str]:
    return [f"batch-{number % BATCHES}" for number in range(params["count"])]


@task
async def count_rows(payloads) -> int:
    return sum(payload["rows"] for payload in payloads)


with DAG("many_sensors", params={"count": 1000}) as dag:
    count_rows(SignalSensor.partial(task_id="wait").expand(signal=batch_names()).output)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


async def cpu_share(seconds: float) -> float:
    began = time.process_time()
    await asyncio.sleep(seconds)
    return (time.process_time() - began) / seconds


async def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as home:
        async with Engine([dag], home=home) as engine:
            print(f"Parking {count:,} sensors, each recorded on disk...")
            memory, began = peak_memory(), time.perf_counter()
            async with engine.events(state="up_for_reschedule") as events:
                run = await engine.trigger("many_sensors", conf={"count": count})
                for _ in range(count):
                    await anext(events)
            print(f"  parked in     {time.perf_counter() - began:.1f} s")
            # Each sensor looks once for a signal that came while it was parking.
            while await cpu_share(0.25) > 0.1:
                pass
            print(f"  memory        {(peak_memory() - memory) / count / 1000:.2f} KB each, at the peak")
            print(f"  CPU, waiting  {await cpu_share(2):.2%} of one core")

            print(f"Sending {BATCHES} signals...")
            began = time.perf_counter()
            await asyncio.gather(*(engine.send(f"batch-{number}", {"rows": 1}) for number in range(BATCHES)))
            state, seconds = await run.wait(), time.perf_counter() - began
            print(
                f"  woke          {await run.xcom('count_rows'):,} in {seconds:.1f} s ({count / seconds:,.0f} a second)"
            )
            print(f"  run           {state}")


if __name__ == "__main__":
    size = sys.argv[1] if len(sys.argv) > 1 else "100000"
    if not size.isdecimal() or not int(size):
        sys.exit(f"usage: {sys.argv[0]} [number of sensors]")
    asyncio.run(main(int(size)))
