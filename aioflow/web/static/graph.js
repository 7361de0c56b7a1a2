// The graph. The server places the boxes; they are links on a sheet that scrolls, drags and zooms.

import { redraw } from "./api.js";
import { find, h } from "./dom.js";
import { count, number, span, stateName } from "./format.js";
import { inWords, progress } from "./summary.js";
import { findBox, foldButton, isFound, loopMark, summaryOf, toggle } from "./tree.js";
import { empty } from "./widgets.js";

/** @import {Scene} from "./dag.js" */

// A graph that would have to shrink past this to fit opens at this size, and scrolls.
const READABLE = 0.68;
const MARGIN = 24;
/** @type {WeakMap<Api.Graph, ReturnType<typeof edgesOf>>} */
const drawnEdges = new WeakMap();
/** @type {{dag?: string, task?: string, sought?: string, scale: number, byHand?: boolean}} */
let camera = { scale: 1 };

const frame = () => find(".graph");
/** @param {Element} box @param {Api.Graph} drawing */
const fitting = (box, drawing) => Math.min(1.15, (box.clientWidth - MARGIN) / drawing.width, (box.clientHeight - MARGIN) / drawing.height);

/** @param {number} scale */
function zoomTo(scale, x = frame().clientWidth / 2, y = frame().clientHeight / 2) {
  const box = frame(), next = Math.min(2, Math.max(0.02, scale)), ratio = next / camera.scale;
  const left = (box.scrollLeft + x) * ratio - x, top = (box.scrollTop + y) * ratio - y;
  Object.assign(camera, { scale: next, byHand: true });
  box.style.setProperty("--scale", String(next));
  box.scrollTo(left, top);
}

/** @param {WheelEvent} event */
function onwheel(event) {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const { left, top } = frame().getBoundingClientRect();
  zoomTo(camera.scale * 2 ** (-Math.max(-30, Math.min(30, event.deltaY)) / 100), event.clientX - left, event.clientY - top);
}

/** @param {PointerEvent & {target: Element}} event */
function onpointermove(event) {
  if (event.buttons === 1 && event.pointerType === "mouse" && !event.target.closest("a, button") && event.target !== frame()) {
    frame().scrollBy(-event.movementX, -event.movementY);
  }
}

/** Enter, in the search box, moves to the first that is found. @param {KeyboardEvent & {target: Element}} event */
function onkeyup(event) {
  if (event.key === "Enter" && event.target.matches(".search") && frame().querySelector(".node[data-found]")) find(".node[data-found]").focus();
}

/** @param {Api.Graph} drawing */
function edgesOf(drawing) {
  const paths = [...new Set(drawing.edges.map(([, , path]) => path))];
  const tips = new Set(paths.map((path) => path.split(" ").slice(-2).join(" ")));
  return {
    lines: paths.join(""),
    dense: paths.length > 300,
    tips: [...tips].map((tip) => `M${tip}l-7 -4v8z`).join(""),
    labels: drawing.edges.filter(([, , , label]) => label),
  };
}

/** @param {Scene} scene @param {Api.Graph} drawing */
export function graph({ dag, tree, run, route, link }, drawing) {
  if (!drawing.boxes.length) return empty("This DAG has no tasks");
  const edges = drawnEdges.get(drawing) ?? edgesOf(drawing), { lines, tips, labels, dense } = edges;
  drawnEdges.set(drawing, edges);
  const found = new Set([...tree.members.values()].filter((member) => isFound(member, route)));
  const touching = drawing.edges.filter(([source, target]) => source === route.declared || target === route.declared);

  /** @param {HTMLElement} box @param {boolean} isNew */
  function drawn(box, isNew) {
    if (camera.dag !== dag.dag_id) camera = { dag: dag.dag_id, scale: 1 };
    if (isNew) new ResizeObserver(redraw).observe(box);
    if (!camera.byHand) camera.scale = Math.max(READABLE, fitting(box, drawing));
    box.style.setProperty("--scale", String(camera.scale));
    if (isNew) box.querySelector(".node")?.scrollIntoView({ block: "center", inline: "nearest" });
    if (isNew || camera.task !== route.declared) box.querySelector(".node[aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    if (found.size && (isNew || camera.sought !== route.query.find)) {
      if (camera.scale < READABLE) zoomTo(READABLE);
      box.querySelector("[data-found]")?.scrollIntoView({ block: "center", inline: "center" });
    }
    [camera.task, camera.sought] = [route.declared, route.query.find];
  }

  /** @param {[id: string, kind: string, x: number, y: number, width: number, height: number]} box */
  function node([id, kind, x, y, width, height]) {
    const member = tree.members.get(id), style = `left:${x}px;top:${y}px;width:${width}px;height:${height}px`;
    if (kind === "block") return h(".block", { style, title: "These do not depend on each other. An edge ends at its task's row." });
    if (!member) return null;
    const whole = summaryOf(member, run);
    const state = `s-${whole.state || "none"}`, onclick = () => toggle(dag, id);
    if (kind === "open") {
      return h(".group", { style, "data-found": found.has(member) }, h("button.fold", { "aria-expanded": true, title: member.note, onclick }, h("span.clipped", member.label, member.mapped && " [ ]", loopMark(member))));
    }
    const status = !run ? (kind === "task" ? member.note : `${member.tasks.length} tasks`)
      : whole.several ? progress(whole)
      : whole.state ? `${stateName(whole.state)}${whole.seconds ? ` · ${span(whole.seconds)}` : ""}` : member.note;
    const props = { style, class: state, "data-found": found.has(member), title: `${id}\n${run ? inWords(whole) : member.note}` };
    const content = [h("i.mark"), h("b.clipped", member.label, member.mapped && (whole.several && kind === "task" ? ` [${number(whole.total)}]` : " [ ]"), loopMark(member)), h("small.clipped", status), h("span.unseen", `${id}: ${inWords(whole)}`)];
    return kind === "folded" ? h("button.node.folded", { ...props, "aria-expanded": false, onclick }, content)
      : h("a.node", { ...props, href: run && link(run.dag_run_id, id), tabindex: 0, "aria-current": id === route.declared && "true" }, content);
  }

  return [
    h(".toolbar", { onkeyup }, findBox(route),
      h(".grow.faint.clipped", route.query.find ? `${count(found.size, "task")} found`
        : run && tree.former.length > 0 && ["Former tasks of this run:", tree.former.map(({ id }) => [" ", h("a", { href: link(run.dag_run_id, id) }, id)])]),
      foldButton(dag, tree),
      h("button", { "aria-label": "Zoom out", onclick: () => zoomTo(camera.scale / 1.3) }, "−"),
      h("button", { "aria-label": "Zoom in", onclick: () => zoomTo(camera.scale * 1.3) }, "+"),
      h("button", { onclick: () => zoomTo(fitting(frame(), drawing)) }, "Fit")),
    h(".graph.scrolls", { drawn, onwheel, onpointermove },
      h(".extent", { style: `--width:${drawing.width}px;--height:${drawing.height}px` }, h(".sheet",
        h("svg", { width: drawing.width, height: drawing.height, "aria-hidden": true, class: dense ? "dense" : "" },
          h("path.edges", { d: lines }), h("path.tips", { d: tips }),
          h("path.edges.chosen", { d: touching.map(([, , path]) => path).join("") })),
        drawing.boxes.map(node),
        labels.map(([, , , label, x, y]) => h("span.edge-label.clipped", { style: `left:${x}px;top:${y}px` }, label))))),
  ];
}
