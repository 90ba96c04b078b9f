// Members choose much of what is shown here, so it only ever goes into `textContent`.
const REFRESH_MS = 2000;
const ROWS_AT_ONCE = 200; // More are added as the reader scrolls.
const UNITS = [["d", 86400], ["h", 3600], ["min", 60]];

const element = (id) => document.getElementById(id);
let members = [];
let shown = ROWS_AT_ONCE;

function ago(time) {
  const age = Math.max(Date.now() / 1000 - time, 0);
  const [unit, seconds] = UNITS.find(([, seconds]) => age >= 2 * seconds) ?? ["s", 1];
  return `${Math.floor(age / seconds)} ${unit} ago`;
}

function describe(member, link, isUs) {
  const online = link || isUs ? true : member.online;
  const state = online ? "online" : online === false ? "offline" : "unknown";
  const otherwise = state === "offline" ? "never" : state;
  const cells = [
    member.name + (isUs ? " (this machine)" : ""),
    member.group ?? "(nickname)",
    !online && member.last_seen ? ago(member.last_seen) : otherwise,
    member.version ?? "",
    link?.path ?? "",
    link ? `${Math.ceil(link.round_trip * 1000)} ms` : "",
  ];
  const words = [cells[0], cells[1], state, cells[3], cells[4], ...member.services];
  return { ...member, state, cells, words: words.join(" ").toLowerCase() };
}

function linkTo(service, host) {
  const link = document.createElement("a");
  const urls = new Map([["web", `http://${host}/`], ["ssh", `ssh://${host}`]]);
  link.href = urls.get(service) ?? `http://${service}.${host}/`;
  link.textContent = service;
  return link;
}

// Only what has changed is replaced, so that a selection or the focus outlasts a refresh.
function fill(row, member) {
  row.className = member.state;
  member.cells.forEach((text, place) => {
    const cell = row.cells[place] ?? row.insertCell();
    if (cell.textContent !== text) cell.textContent = text;
  });
  const cell = row.cells[member.cells.length] ?? row.insertCell();
  const links = [member.host, ...member.services].join(" ");
  if (cell.dataset.links !== links) {
    cell.dataset.links = links;
    cell.replaceChildren(...member.services.map((service) => linkTo(service, member.host)));
  }
}

function draw() {
  const terms = element("filter").value.toLowerCase().split(/\s+/);
  const matching = members.filter((member) => terms.every((term) => member.words.includes(term)));
  const online = matching.filter((member) => member.state === "online").length;
  const total = matching.length < members.length ? ` of ${members.length}` : "";
  element("count").textContent = `${matching.length}${total} listed, ${online} online`;
  const rows = element("rows");
  const visible = matching.slice(0, shown);
  visible.forEach((member, place) => fill(rows.rows[place] ?? rows.insertRow(), member));
  while (rows.rows.length > visible.length) rows.deleteRow(-1);
}

async function refresh() {
  let problem;
  try {
    const fleet = await (await fetch("/members")).json();
    members = fleet.members.map((each) => describe(each, fleet.links[each.id], each.id === fleet.id));
    problem = fleet.problem;
    draw();
  } catch {
    problem = "the gateway does not answer, so this list may be old";
  }
  element("problem").textContent = `${problem}.`;
  element("problem").hidden = !problem;
}

async function follow() {
  await refresh();
  // A hidden tab asks for nothing, as each look makes the gateway ask the nameservers.
  do await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  while (document.hidden);
  follow();
}

element("proxy-file").textContent = `${location.origin}/proxy.pac`;
element("filter").addEventListener("input", () => {
  shown = ROWS_AT_ONCE;
  draw();
});
new IntersectionObserver((entries) => {
  if (entries.at(-1).isIntersecting && element("rows").rows.length >= shown) {
    shown += ROWS_AT_ONCE;
    draw();
  }
}, { rootMargin: "800px" }).observe(element("end"));
follow();
