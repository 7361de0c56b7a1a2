"""An agent that calls tools until it has an answer, reports its progress, and asks before it spends money.

    python examples/agent.py ticket-1

It prints the progress, and waits for a decision from another terminal:

    aioflow post agent ticket-1 approve        # or: reject '"too much"'

Kill it at any point, and give the same command again. No finished call of the model or a tool is repeated.
"""

import asyncio
import sys
from datetime import timedelta

from aioflow import DAG, Engine, publish, receive, task


@task(retries=3, retry_delay=1)
async def think(history: list[str]) -> dict[str, str]:
    """Stands in for a language model."""
    print(f"(the model reads {len(history)} lines)", flush=True)
    await asyncio.sleep(0.3)
    if len(history) == 1:
        return {"tool": "find_order", "input": "7"}
    if len(history) == 2:
        return {"tool": "refund", "input": "40 EUR"}
    return {"answer": f"About your order: {history[-1]}."}


@task
async def use_tool(name: str, given: str) -> str:
    print(f"(the tool {name} runs)", flush=True)
    return {"find_order": f"order {given} arrived broken", "refund": f"{given} has been refunded"}[name]


async def objection(action: str) -> str | None:
    await publish(f"May I {action}?")
    decision = await receive("approve", "reject", timeout=timedelta(days=3))
    if decision is None:
        return "nobody approved it in time"
    return None if decision.name == "approve" else f"it was rejected as {decision.payload}"


@task
async def answer(params) -> str:
    history = [params["question"]]
    while "answer" not in (thought := await think(history)):
        tool, given = thought["tool"], thought["input"]
        refusal = await objection(f"{tool} {given}") if tool == "refund" else None
        history.append(refusal or await use_tool(tool, given))
        await publish(history[-1])
    return thought["answer"]


with DAG("agent", params={"question": "Where is my money for order 7?"}) as agent:
    answer()


async def main(ticket: str) -> None:
    async with Engine([agent]) as engine:
        run = await engine.trigger(agent, run_id=ticket)
        async for progress in run.updates():
            print(progress, flush=True)
        print(await run.result())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
