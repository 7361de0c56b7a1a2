// A DAG's groups and tasks, and which groups are folded. The grid, the graph and the gantt chart share this.

import { refresh } from "./api.js";
import { h } from "./dom.js";
import { searchBox } from "./list.js";
import { summary } from "./summary.js";

/**
 * @import {Route} from "./api.js"
 * @typedef {Api.Member & {ancestors: Member[], tasks: string[], isFormer?: boolean}} Member `tasks` are those that it stands for.
 * @typedef {{members: Map<string, Member>, hasGroups: boolean, former: Member[]}} Tree
 * @typedef {{all: boolean, toggled: Set<string>, revealed: Set<string>, revealedFor: string}} Folding
 *   `toggled` groups differ from `all`. `revealed` ones are open because they hold what was looked for.
 */

// A DAG with more tasks than this starts with its groups folded.
const SMALL_DAG = 40;
/** @type {WeakMap<Api.Outline, Tree>} */
const trees = new WeakMap();
/** @type {Map<string, Folding>} */
const foldings = new Map();

/** @param {Api.Dag} dag */
function folding(dag) {
  const state = foldings.get(dag.dag_id) ?? { all: dag.task_count > SMALL_DAG, toggled: new Set(), revealed: new Set(), revealedFor: "" };
  foldings.set(dag.dag_id, state);
  return state;
}

/** @param {Api.Dag} dag @param {string} group */
function isFolded(dag, group) {
  const { all, toggled, revealed } = folding(dag);
  return !revealed.has(group) && all !== toggled.has(group);
}

/** As the graph's route takes it. @param {Api.Dag} dag */
export function foldingQuery(dag) {
  const { all, toggled, revealed } = folding(dag);
  return { fold_all: all, toggled: [...new Set([...toggled, ...revealed])].filter((group) => isFolded(dag, group) !== all) };
}

/** Whether "Find a task" finds it, by its id or its display name. @param {Member} member @param {Route} route */
export function isFound(member, route) {
  const words = route.query.find?.toLowerCase().match(/\S+/g), names = `${member.id} ${member.label}`.toLowerCase();
  return Boolean(words?.every((word) => names.includes(word)));
}

/** @param {Route} route */
export const findBox = (route) => searchBox("Find a task", route, "find");

/** Opens the groups around the chosen task, and around those that are found. @param {Api.Dag} dag @param {Tree} tree @param {Route} route */
export function reveal(dag, tree, route) {
  const state = folding(dag), wanted = JSON.stringify([route.declared, route.query.find]);
  if (state.revealedFor === wanted) return;
  const sought = [...tree.members.values()].filter((member) => member.id === route.declared || isFound(member, route));
  state.revealed = new Set(sought.flatMap((member) => member.ancestors.map((group) => group.id)));
  state.revealedFor = wanted;
}

/** @param {Api.Dag} dag @param {string} group */
export function toggle(dag, group) {
  const { all, toggled, revealed } = folding(dag), wasFolded = isFolded(dag, group);
  revealed.delete(group);
  if (wasFolded === all) toggled.add(group);
  else toggled.delete(group);
  refresh();
}

/** @param {Api.Dag} dag @param {Tree} tree */
export function foldButton(dag, tree) {
  const state = folding(dag);
  const onclick = () => {
    state.all = !state.all;
    state.toggled.clear();
    state.revealed.clear();
    refresh();
  };
  return tree.hasGroups && h("button", { onclick }, state.all ? "Unfold all" : "Fold all");
}

/** @param {Api.Outline} outline @returns {Tree} */
export function treeOf(outline) {
  const known = trees.get(outline);
  if (known) return known;
  /** @type {Map<string, Member>} */
  const members = new Map();
  for (const member of outline.members) {
    const parent = members.get(member.parent ?? "");
    /** @type {Member} */
    const node = { ...member, ancestors: parent ? [...parent.ancestors, parent] : [], tasks: [] };
    if (node.kind === "task") for (const holder of [node, ...node.ancestors]) holder.tasks.push(node.id);
    members.set(node.id, node);
  }
  const tree = { members, hasGroups: outline.members.some((member) => member.kind === "group"), former: [] };
  trees.set(outline, tree);
  return tree;
}

/** The tree, and after it the tasks that only these runs have, such as those that were since renamed. @param {Tree} tree @param {Api.GridRun[]} runs @returns {Tree} */
export function withFormerTasks(tree, runs) {
  const ids = [...new Set(runs.flatMap((run) => Object.keys(run.cells).filter((id) => !tree.members.has(id))))];
  const former = ids.map((id) => ({ id, label: id, kind: "task", parent: null, mapped: false, note: "", max_iterations: 0, isFormer: true, ancestors: [], tasks: [id] }));
  const members = former.length ? new Map(tree.members) : tree.members;
  for (const member of former) members.set(member.id, member);
  return { ...tree, former, members };
}

/** While something is looked for, just what is found, with what is around and inside it. @param {Api.Dag} dag @param {Tree} tree @param {Route} route */
export function visibleMembers(dag, tree, route) {
  const visible = [...tree.members.values()].filter((member) => !member.ancestors.some((group) => isFolded(dag, group.id)));
  if (!route.query.find?.trim()) return visible;
  const found = new Set([...tree.members.values()].filter((member) => isFound(member, route)));
  const around = new Set([...found].flatMap((member) => member.ancestors));
  return visible.filter((member) => around.has(member) || [member, ...member.ancestors].some((one) => found.has(one)));
}

/** Those of a member's tasks that the run's own graph has. @param {Member} member @param {Api.GridRun | null} run */
export const tasksIn = (member, run) => (run?.absent.length ? member.tasks.filter((id) => !run.absent.includes(id)) : member.tasks);

/** @param {Member} member @param {Api.GridRun | null} run */
export const summaryOf = (member, run) => summary(tasksIn(member, run), run);

/** @param {Member} member */
export const loopMark = ({ max_iterations: most }) => most > 0 && h("span.faint", { title: `max_iterations is ${most}` }, " (loop)");

/** A member's name at the start of a row. @param {Api.Dag} dag @param {Member} member @param {string | false} href */
export function rowLabel(dag, member, href) {
  const props = { style: `--depth:${member.ancestors.length}`, title: member.id };
  const name = h("span.clipped", member.label, member.mapped && h("span.faint", " [ ]"), loopMark(member), member.isFormer && h("span.faint", " (former)"));
  if (member.kind === "task") return h(href ? "a.row-label" : "span.row-label", { ...props, href }, name);
  return h("button.row-label.fold", { ...props, "aria-expanded": !isFolded(dag, member.id), onclick: () => toggle(dag, member.id) }, name);
}
