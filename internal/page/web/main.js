// The filters, the age of the page, and reloading.

const reloadEvery = 60; // seconds
const filterNames = ["user", "host", "model", "show"];
const parts = [
	["hosts", "Hosts", hostsPart], ["waiting", "Waiting", waitingPart], ["reservations", "Reservations", reservationsPart], ["use", "Use", usePart],
];

let data = JSON.parse(byId("data").textContent);

// The filters are kept in the address, so they outlive a reload and can be sent as a link.
function readFilter() {
	const given = new URLSearchParams(location.hash.slice(1));
	const filter = Object.fromEntries(filterNames.map(name => [name, given.get(name) || ""]));
	if (![...byId("show").options].some(option => option.value === filter.show)) filter.show = "";
	return filter;
}

function setFilter(change) {
	const chosen = Object.entries({...readFilter(), ...change}).filter(([, value]) => value);
	history.replaceState(null, "", "#" + new URLSearchParams(chosen));
	draw();
}

// offer leaves an unchanged list alone, since its reader may have it open.
function offer(select, all, values, label) {
	const wanted = ["", ...sortedSet(values.filter(Boolean))];
	if (wanted.length === select.length && wanted.every((value, i) => select.options[i].value === value)) return;
	fill(select, wanted.map(value => new Option(value ? label(value) : all, value)));
}

function drawFilters(filter) {
	const gpus = data.hosts.flatMap(host => host.gpus);
	const users = [...gpus.flatMap(gpu => gpu.holders || []), ...data.waiting, ...data.use].map(item => item.user);
	offer(byId("user"), "all users", [filter.user, ...users], String);
	offer(byId("model"), "all models", [filter.model, ...gpus.map(gpu => gpu.model)], modelName);
	for (const name of filterNames) if (byId(name).value !== filter[name]) byId(name).value = filter[name];
	byId("clear").hidden = filterNames.every(name => !filter[name]);
}

function draw() {
	const filter = readFilter(), focused = document.activeElement?.id;
	drawFilters(filter);
	fill(byId("title"), data.about.title);
	fill(byId("totals"), totals(data));
	fill(byId("models"), modelCards(data, filter, setFilter));
	for (const [id, , content] of parts) {
		fill(byId(id), content(data, filter, setFilter));
		byId(id).hidden = !byId(id).firstChild;
	}
	fill(byId("parts"), parts.map(([id, name]) => !byId(id).hidden && button("", () => byId(id).scrollIntoView(), name)));
	drawAge();
	byId("main").hidden = false;
	if (focused) byId(focused)?.focus({preventScroll: true});
}

function drawAge() {
	const made = data.about.made, seconds = Date.now() / 1000 - made, stale = seconds > staleAfter;
	const warning = stale ? `△ This page is out of date. It was written ${age(seconds)} ago, so the GPUs may have changed.` : "";
	fill(byId("made"), `Written ${moment(made)}, ${age(seconds)} ago`);
	if (byId("stale").textContent !== warning) fill(byId("stale"), warning); // a screen reader speaks each change
	byId("stale").hidden = !stale;
	document.body.classList.toggle("stale", stale);
	document.title = (stale ? "Out of date: " : "") + data.about.title;
}

// reload takes only the data from the server, so the reader keeps their place. It also outlives a server that is down.
async function reload() {
	if (location.protocol === "file:") return location.reload(); // a script may not read a file
	const answer = await fetch(location.href, {cache: "no-cache", signal: AbortSignal.timeout(reloadEvery * 1000)});
	const html = await answer.text();
	const block = /<script id="data" type="application\/json">([^<]*)<\/script>/.exec(html);
	if (!answer.ok || !block || !html.trimEnd().endsWith("</html>")) return;
	if (!html.includes(byId("script").textContent) || !html.includes(byId("style").textContent)) return location.reload(); // an upgrade
	const fresh = JSON.parse(block[1]);
	if (fresh.about.made === data.about.made) return;
	data = fresh;
	draw();
}

const tryReload = () => reload().catch(error => console.warn("The page was not reloaded:", error));

for (const name of filterNames) byId(name).addEventListener("input", event => setFilter({[name]: event.target.value}));
byId("clear").addEventListener("click", () => setFilter(Object.fromEntries(filterNames.map(name => [name, ""]))));
addEventListener("hashchange", draw);
// A browser may stop the timers of a hidden tab.
document.addEventListener("visibilitychange", () => {
	if (!document.hidden && Date.now() / 1000 - data.about.made > 2 * reloadEvery) tryReload();
});
setInterval(drawAge, 1000);
setInterval(tryReload, reloadEvery * 1000);
draw();
