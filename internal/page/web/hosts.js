// The free GPUs of each model, and the rows of hosts.

const idleAfter = 5 * 60; // seconds; a shorter pause is normal
const staleAfter = 10 * 60; // seconds, for the page and for a host's report
const manyGPUs = 16; // a host with more gets small tiles

// Each look has a sign and a word besides its colour.
const signs = {free: "○", leased: "●", idle: "◐", busy: "◆", fault: "✕", unavailable: "✕", excluded: "–"};

const isIdle = gpu => gpu.state === "leased" && gpu.idle >= idleAfter;
const isFaulty = gpu => gpu.fault || gpu.state === "unavailable" && !gpu.excluded;
const inPool = hosts => hosts.flatMap(host => host.gpus).filter(gpu => !gpu.excluded);
const countFree = gpus => gpus.filter(gpu => gpu.state === "free").length;
const modelName = model => model.replaceAll("_", " ");

function lookOf(gpu) {
	if (gpu.excluded) return "excluded";
	if (gpu.fault) return "fault";
	if (isIdle(gpu)) return "idle";
	return Object.hasOwn(signs, gpu.state) ? gpu.state : "unavailable";
}

function totals(data) {
	const pool = inPool(data.hosts), down = data.hosts.filter(host => host.problem).length;
	const idle = pool.filter(isIdle).length, faulty = pool.filter(isFaulty).length;
	const omitted = sum(data.hosts.map(host => host.omitted || 0));
	return [
		el("strong", `${whole(countFree(pool))} of ${count(pool.length, "GPU")} free`),
		idle && el("span", `${whole(idle)} held but idle`),
		faulty && el("span", `${whole(faulty)} out of service`),
		down && el("span", `${count(down, "host")} with a problem`),
		omitted && el("span", `${whole(omitted)} more not reported`),
		data.waiting.length && el("span", `${count(data.waiting.length, "job")} waiting`),
	];
}

function modelCards(data, filter, setFilter) {
	const pool = inPool(data.hosts);
	return sortedSet(pool.map(gpu => gpu.model)).map(model => {
		const gpus = pool.filter(gpu => gpu.model === model), free = gpus.filter(gpu => gpu.state === "free");
		const sizes = sortedSet(gpus.filter(gpu => gpu.total_mib).map(gpu => gibibytes(gpu.total_mib) + "G"));
		const forShares = free.filter(gpu => gpu.shared).length;
		const looks = Object.keys(signs).map(look => [look, gpus.filter(gpu => lookOf(gpu) === look).length]).filter(([, n]) => n);
		const card = button(free.length ? ".model" : ".model.none", () => setFilter({model: filter.model === model ? "" : model}),
			el("span.name", el("b", modelName(model)), " ", el("span.muted", sizes.join(", "))),
			el("span.count", el("b", whole(free.length)), ` of ${whole(gpus.length)} free`),
			el("span.stack", looks.map(([look, n]) => part("." + look, n / gpus.length))),
			el("span.muted.rest", words(forShares && `${whole(forShares)} free for shares only`,
				...looks.filter(([look]) => look !== "free").map(([look, n]) => `${whole(n)}\u00a0${look}`))));
		card.id = "model " + model;
		card.setAttribute("aria-pressed", filter.model === model);
		return card;
	});
}

function meter(name, share, figure) {
	const known = Number.isFinite(share);
	return el("div.meter", el("span.muted", name), el(known ? "span.bar" : "span.bar.unknown", known && part("", share)), el("span", figure));
}

function holderLine(holder, now, setFilter) {
	const job = words(jobOf(holder), holder.share_mib && gibibytes(holder.share_mib) + "G share", holder.name);
	return el("div.holder",
		el("div.who", userButton(holder.user, setFilter), holder.since && el("span.muted", age(now - holder.since))),
		job && titled(job, el("div.job.muted", job)),
		holder.until && el("div.muted", `until ${moment(holder.until)}`),
		holder.note && el("div.note", holder.note));
}

const userButton = (user, setFilter) => user && titled(user, button(".user", () => setFilter({user}), user));

function tile(gpu, showModel, now, setFilter) {
	const look = lookOf(gpu), slice = gpu.label.includes(":");
	const used = gpu.used_mib === undefined ? "?" : gibibytes(gpu.used_mib);
	return el("li.gpu." + look,
		el("div.head", el("b", gpu.label), el("span.state", `${signs[look]} ${look}`, look === "idle" && " " + age(gpu.idle))),
		showModel && titled(gpu.model, el("div.job.muted", modelName(slice ? gpu.model.replace(/.*MIG_/, "") : gpu.model))),
		meter("mem", gpu.used_mib / gpu.total_mib, gpu.total_mib ? `${used}/${gibibytes(gpu.total_mib)}G` : "?"),
		// A MIG slice has no load of its own.
		(!slice || gpu.load !== undefined) && meter("load", gpu.load / 100, gpu.load === undefined ? "?" : `${gpu.load}%`),
		(gpu.holders || []).map(holder => holderLine(holder, now, setFilter)),
		gpu.reason && el("div.reason", gpu.reason));
}

// chosenGPUs returns those of a host that pass the filter, or null if the host is not shown.
function chosenGPUs(host, filter) {
	if (!host.host.toLowerCase().includes(filter.host.trim().toLowerCase())) return null;
	const wanted = {free: gpu => gpu.state === "free", idle: isIdle, faults: isFaulty}[filter.show];
	const gpus = host.gpus.filter(gpu => (!wanted || wanted(gpu)) && (!filter.model || gpu.model === filter.model) &&
		(!filter.user || gpu.holders?.some(holder => holder.user === filter.user)));
	const shownWithout = !filter.user && !filter.model && (!wanted || filter.show === "faults" && host.problem);
	return gpus.length || shownWithout ? gpus : null;
}

// A row is kept for the next drawing. The browser then remembers its height, and the page does not jump.
const rows = new Map();

function hostRow(host, gpus, now, setFilter) {
	const models = sortedSet(host.gpus.map(gpu => gpu.model)), pool = inPool([host]);
	if (!rows.has(host.host)) rows.set(host.host, el("article.host"));
	const row = rows.get(host.host);
	fill(row,
		el("div.about", el("h3", host.host),
			pool.length && el("span", `${countFree(pool)} of ${pool.length} free`),
			models.length === 1 && el("span.muted", modelName(models[0]))),
		el("div.body",
			host.problem && el("p.problem", `${signs.fault} ${host.problem}`),
			!host.problem && now - host.reported > staleAfter && el("p.warning", `△ This host's report is ${age(now - host.reported)} old.`),
			!host.problem && !host.gpus.length && !host.omitted && el("p.muted", "This host has no GPU."),
			gpus.length && el(host.gpus.length > manyGPUs ? "ul.gpus.small" : "ul.gpus",
				gpus.map(gpu => tile(gpu, models.length > 1, now, setFilter))),
			host.omitted && el("p.warning", `△ ${whole(host.omitted)} more did not fit into the report; run gpulease status on this host.`)));
	return row;
}

function hostsPart(data, filter, setFilter) {
	const shown = data.hosts.map(host => [host, chosenGPUs(host, filter)]).filter(([, gpus]) => gpus);
	shown.sort(([a], [b]) => collator.compare(a.host, b.host));
	const none = data.hosts.length ? "No GPU matches the filters." : "No host reports GPUs.";
	return [
		heading("Hosts", shown.length, data.hosts.length),
		shown.length ? el("div.panel", shown.map(([host, gpus]) => hostRow(host, gpus, data.about.made, setFilter))) : el("p.empty", none),
	];
}

const heading = (name, shown, all) => el("h2", name, " ", el("span.muted", shown === all ? whole(all) : `${whole(shown)} of ${whole(all)}`));

