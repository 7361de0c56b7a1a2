"""The `order` workload, as far as it is the same for aioflow, its floor and its peers.

An order is validated, reserved, charged, paid, shipped and notified. Each stage logs two lines and gives 2 KB to the
next. One charge in twenty fails once, and the payment is a signal that comes 50 ms after the charge.
"""

import asyncio
import contextvars
import itertools
import logging
import os
import time

from pydantic import BaseModel

SECONDS = float(os.environ.get("BENCH_SECONDS", 3))
PAYMENT_DELAY = 0.05
RETRY_DELAY = 0.01
_payments = set()


class Item(BaseModel):
    sku: str
    title: str
    count: int
    price: float


class Order(BaseModel):
    id: int
    email: str
    items: list[Item]


def order_form(number):
    items = [{"sku": f"{number}-{n}", "title": "A teapot, large, in blue", "count": n, "price": 9.5} for n in range(12)]
    return {"id": number, "email": f"buyer{number}@example.com", "items": items}


def do_stage(name, number, log):
    log.info("%s begins for order %s", name, number)
    lines = [{"sku": f"{number}-{n}", "stage": name, "bin": f"A-{n:03}", "count": n, "net": 9.5} for n in range(28)]
    log.info("%s has done %d lines", name, len(lines))
    return {"id": number, "stage": name, "lines": lines}


def ask_bank(number, is_first_try):
    if is_first_try and number % 20 == 0:
        raise ConnectionError("the bank is busy")


def pay_later(send, *arguments):
    """From outside the task or workflow that calls this."""

    def pay():
        _payments.add(payment := asyncio.ensure_future(send(*arguments)))
        payment.add_done_callback(_payments.discard)

    asyncio.get_running_loop().call_later(PAYMENT_DELAY, pay, context=contextvars.Context())


def file_log(folder):
    """For engines that keep no logs of their own."""
    log = logging.Logger("orders")
    log.addHandler(logging.FileHandler(f"{folder}/orders.log"))
    return log


def expect(got, wanted):
    if got != wanted:
        raise RuntimeError(f"The workload gave {got!r}, not {wanted!r}.")


async def sustain(one, in_flight, seconds=SECONDS):
    """Keep that many calls of `one(number)` going, after a warm-up. The time runs until the last has ended."""
    numbers, took = itertools.count(), []

    async def keep_going(until):
        while (began := time.perf_counter()) < until:
            await one(next(numbers))
            took.append(time.perf_counter() - began)

    for callers, span in (min(in_flight, 25), seconds / 10), (in_flight, seconds):
        took.clear()
        began, cpu = time.perf_counter(), time.process_time()
        await asyncio.gather(*(keep_going(began + span) for _ in range(callers)))
    return {
        "per_s": round(len(took) / (time.perf_counter() - began)),
        "cpu_us_each": round((time.process_time() - cpu) / len(took) * 1e6),
        "p99_ms": round(sorted(took)[len(took) * 99 // 100] * 1000),
        "calls": next(numbers),
    }
