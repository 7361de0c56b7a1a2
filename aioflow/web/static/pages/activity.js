// The home page's charts. Their bars are boxes, not a drawing, so the labels keep their size on any screen.

import { h } from "../dom.js";
import { count, mark, number, span, stamp } from "../format.js";

/** @import {Child} from "../dom.js" */

/** @param {Api.Step[]} steps @param {(step: Api.Step) => number} measure */
const sum = (steps, measure) => steps.reduce((total, step) => total + measure(step), 0);

/**
 * @param {Api.Step[]} steps
 * @param {object} chart
 * @param {string} chart.label What it shows, for those who cannot see it.
 * @param {(step: Api.Step) => Record<string, number>} chart.parts A step's amounts from the bottom up, by the state that colours each.
 * @param {(amount: number) => string} chart.spell
 * @param {(step: Api.Step) => string} chart.describe
 */
function bars(steps, { label, parts, spell, describe }) {
  const top = Math.max(...steps.map((step) => Object.values(parts(step)).reduce((a, b) => a + b)));
  const isLong = Date.parse(steps[steps.length - 1].start) - Date.parse(steps[0].start) > 2 * 86400_000;
  const tick = (/** @type {number} */ at) => h("span", isLong ? stamp(steps[at].start).slice(5, 16) : stamp(steps[at].start).slice(11, 16));
  return h(".bars", { role: "img", "aria-label": label },
    h(".scale", top ? spell(top) : "None"),
    h(".plot", steps.map((step) => h("div", { title: `${stamp(step.start).slice(0, 16)}: ${describe(step)}` },
      Object.entries(parts(step)).map(([state, amount]) => amount > 0 && h("i", { class: `s-${state}`, style: `height:${((100 * amount) / top).toFixed(1)}%` }))))),
    h(".scale", tick(0), tick(steps.length >> 1), h("span", "now")));
}

/** @param {string} title @param {Child} summary @param {Child} chart */
const card = (title, summary, chart) => h("section.card", h("div", h("h2", title), summary), chart);

/** @param {Api.Step[]} steps */
export function throughput(steps) {
  const succeeded = sum(steps, (step) => step.tasks_succeeded), failed = sum(steps, (step) => step.tasks_failed);
  const failedRuns = sum(steps, (step) => step.runs_failed), runs = failedRuns + sum(steps, (step) => step.runs_succeeded);
  const length = steps.length > 1 ? (Date.parse(steps[1].start) - Date.parse(steps[0].start)) / 1000 : 60;
  return card("Throughput",
    h(".legend",
      h("span", mark("success"), `${count(succeeded, "task")} succeeded`), h("span", mark("failed"), `${number(failed)} failed`),
      h("span", `${count(runs, "run")} ended, ${number(failedRuns)} failed`)),
    bars(steps, {
      label: `Tasks that ended over time: ${number(succeeded)} succeeded and ${number(failed)} failed`,
      parts: (step) => ({ success: step.tasks_succeeded, failed: step.tasks_failed }),
      spell: (amount) => `${count(amount, "task")} in ${span(length)}`,
      describe: (step) => `${number(step.tasks_succeeded)} succeeded, ${number(step.tasks_failed)} failed`,
    }));
}

/** @param {Api.Step[]} steps */
export function queueAge(steps) {
  const longest = Math.max(...steps.map((step) => step.queue_age));
  return card("Queue age",
    h("p.faint", "The longest that a ready task had waited for a slot."),
    bars(steps, {
      label: longest ? `Queue age over time: at most ${span(longest)}, and lately ${span(steps[steps.length - 1].queue_age)}` : "No task was seen waiting",
      parts: (step) => ({ running: step.queue_age }),
      spell: span,
      describe: (step) => (step.queue_age ? span(step.queue_age) : "no wait"),
    }));
}
