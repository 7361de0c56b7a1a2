// Assets: a graph across DAGs, a list, and one asset's updates.

import { call, dagLink, get, getSeldom, path, withQuery } from "../api.js";
import { h } from "../dom.js";
import { dialog, field, jsonIn } from "../form.js";
import { ago, count, number, time } from "../format.js";
import { jsonAt, membersOf, objectOf } from "../json.js";
import { dagFilter, isFiltered, listPage, paging, searchBox, unfiltered } from "../list.js";
import { choices, empty, facts, table } from "../widgets.js";
import { back, dagLinks } from "./parts.js";
import { may } from "./session.js";

/**
 * @import {Route} from "../api.js"
 * @typedef {{drawing: Api.AssetGraph} | {page: Api.Assets} | {asset?: Api.ListedAsset, updates: Api.AssetEvents}} Loaded
 */

export const title = "Assets";

const SMALLEST_SCALE = 0.7;

/** @param {string} name Its URI, if it has one. */
const linkTo = (name) => path`#/assets/${name}`;
const nothing = () => empty("No assets", "Give a task ", h("code", "outlets"), ", or schedule a DAG on an ", h("code", "Asset"), ".");

/** @param {Route} route @returns {Promise<Loaded>} */
export async function load(route) {
  const [name] = route.steps, chosen = { search: route.query.q, dag_id: route.query.dag };
  if (name) {
    /** @type {[Api.Assets, Api.AssetEvents]} */
    const [{ assets }, updates] = await Promise.all([getSeldom("assets", { search: name.slice(0, 250), limit: 1000 }), get("assets/events", { asset: name, limit: 50 })]);
    return { asset: assets.find((one) => one.uri === name) ?? assets.find((one) => one.name === name), updates };
  }
  return route.query.view === "list" ? { page: await get("assets", { ...chosen, ...paging(route) }) } : { drawing: await getSeldom("assets/graph", chosen) };
}

/** @param {Loaded} loaded @param {Route} route */
export function view(loaded, route) {
  if ("updates" in loaded) return details(route.steps[0], loaded.asset, loaded.updates);
  const tools = choices("View", "view", route.query.view, [[null, "Graph"], ["list", "List"]]);
  if ("drawing" in loaded) {
    const { drawing } = loaded, total = drawing.total_entries;
    return h(".page.fills",
      h(".heading", h("h1", "Assets ", h("span.faint", number(total))), tools),
      h(".filters", { role: "search" }, searchBox("Search assets", route), dagFilter(route), isFiltered(route) && h("a", { href: unfiltered(route) }, "Remove the filters")),
      drawing.drawn < total && h("p.notice", `The first ${count(drawing.drawn, "asset")} are drawn. Search, or choose a DAG, to see the others.`),
      total ? graph(drawing) : isFiltered(route) ? empty("Nothing matches") : nothing());
  }
  const rows = loaded.page.assets.map((one) => h("tr",
    h("td.wide", h(".titled", h("a.name.clipped", { href: linkTo(one.uri ?? one.name) }, one.name), one.is_alias && h("span.tag", "alias")),
      one.uri !== one.name && h("code.faint.clipped", one.uri)),
    h("td", dagLinks(one.producers, 2)), h("td", dagLinks(one.consumers, 2)), h("td", ago(one.updated_at)),
    h("td.narrow", h(".buttons", updateButton(one)))));
  return listPage({ title, route, page: loaded.page, rows, tools, filters: dagFilter(route), headings: ["Asset", "Updated by", "Starts", "Last update", ""], nothing: nothing() });
}

/** @param {Api.AssetGraph} drawing */
function graph({ width, height, nodes, links }) {
  const paths = (/** @type {boolean} */ isReading) => links.filter((link) => link.only_reads === isReading).map((link) => link.path).join("");
  // Each path ends with the point where it meets its target.
  const tips = links.map((link) => `M${link.path.split(" ").slice(-2).join(" ")}l-7-4v8z`).join("");
  const boxes = nodes.map((node) => {
    const isDag = node.kind === "dag", style = `left:${node.x}px;top:${node.y}px;width:${node.width}px;height:${node.height}px`;
    return h("a.node", { class: isDag ? "of-dag" : "of-asset", style, href: isDag ? dagLink(node.label) : linkTo(node.uri ?? node.label), title: node.uri ?? node.label },
      h("i.mark"), h("b.clipped", node.label),
      h("small.clipped", isDag ? "DAG" : node.updated_at ? ago(node.updated_at) : node.kind === "alias" ? "Alias" : "Never updated"));
  });
  // It shrinks to fit for as long as its labels can be read, and scrolls beyond that.
  const drawn = (/** @type {HTMLElement} */ frame) => frame.style.setProperty("--scale", String(Math.min(1, Math.max(SMALLEST_SCALE, frame.clientWidth / width))));
  return [
    h(".graph.scrolls.framed", { drawn, tabindex: 0, role: "group", "aria-label": "Assets and their DAGs" },
      h(".extent", { style: `--width:${width}px;--height:${height}px` }, h(".sheet",
        h("svg", { width, height, "aria-hidden": true }, h("path.edges", { d: paths(false) }), h("path.edges.reads", { d: paths(true) }), h("path.tips", { d: tips })), boxes))),
    h("p.faint", "A line leads from a DAG to what it updates, and from an asset to the DAGs that it starts. A dashed one leads to a DAG that only reads it."),
  ];
}

/** @param {string} name @param {Api.ListedAsset | undefined} asset @param {Api.AssetEvents} updates */
function details(name, asset, { asset_events: updates }) {
  const rows = updates.map((one) => h("tr", { key: one.id },
    h("td", time(one.at)),
    h("td", one.dag_id ? h("a.clipped.short", { href: dagLink(one.dag_id, one.run_id, one.task_id) }, `${one.dag_id} · ${one.task_id}`) : h("span.faint", "From outside")),
    h("td", one.partition_key && h("span.clipped.short", one.partition_key)),
    h("td.wide", Object.keys(one.extra).length > 0 && h("code.clipped", { title: jsonAt(one, "extra") }, jsonAt(one, "extra")))));
  return h(".page", back("#/assets", "Assets"),
    h(".heading", h("h1.clipped", asset?.name ?? name), asset && updateButton(asset)),
    asset && h(".card", facts([
      asset.uri !== null && ["URI", h("code", asset.uri)],
      ["Updated by", dagLinks(asset.producers, 50)], ["Starts", dagLinks(asset.consumers, 50)], ["Read by", dagLinks(asset.readers, 50)],
      ["Around it", h("a", { href: withQuery("#/assets", { q: asset.name.slice(0, 250) }) }, "See it in the graph")],
    ])),
    h("h2", "Latest updates"),
    rows.length ? table(["When", "By", "Partition", "Extra"], rows) : empty("Never updated"));
}

/** Only a task can update an alias. @param {Api.ListedAsset} asset */
const updateButton = (asset) => may("operator") && !asset.is_alias && h("button", {
  "aria-label": `Record an update of ${asset.name}`,
  onclick: () => dialog({
    title: `Record an update of ${asset.name}`, verb: "Record",
    body: [
      h("p", asset.consumers.length ? `This may start ${asset.consumers.slice(0, 10).join(", ")}${asset.consumers.length > 10 ? " and others" : ""}.` : "No DAG is scheduled on it."),
      field("Extra", h("textarea", { name: "extra", rows: 3, placeholder: '{"rows": 120}' }), "Optional. A JSON object."),
      field("Partition key", h("input", { name: "partition_key", maxlength: 250, "data-about": "partition" }), "For an asset that has partitions."),
    ],
    async submit(inputs) {
      const named = membersOf({ uri: asset.uri ?? asset.name, partition_key: inputs.partition_key.value.trim() || null });
      await call("POST", "assets/events", objectOf([["extra", jsonIn(inputs.extra)], ...named]));
      return "The update was recorded.";
    },
  }),
}, "Record an update");
