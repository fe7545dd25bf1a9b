// The waiting jobs, the reservations and the charts of use.

const expanded = new Set(); // the tables whose reader has asked for all rows

// table shows the first items, with a button for the rest. On a phone, each cell shows its column's name.
function table(name, limit, columns, items, cells) {
	const shown = expanded.has(name) ? items : items.slice(0, limit);
	const body = el("tbody", shown.map(item => el("tr", cells(item).map((content, i) => {
		const cell = el("td", content);
		cell.dataset.column = columns[i];
		return cell;
	}))));
	const panel = el("div.panel", el("table." + name, el("thead", el("tr", columns.map(column => el("th", column)))), body),
		shown.length < items.length && button(".more", () => {
			expanded.add(name);
			panel.replaceWith(table(name, limit, columns, items, cells));
		}, `Show all ${whole(items.length)}`));
	return panel;
}

function waitingPart(data, filter, setFilter) {
	const now = data.about.made, shown = data.waiting.filter(w => !filter.user || w.user === filter.user);
	const cells = w => [
		jobOf(w), userButton(w.user, setFilter), words(w.name, w.note), String(w.gpus), w.since && age(now - w.since),
		[w.reason, w.latest_start > now && el("div.muted", `starts by ${moment(w.latest_start)}`)],
	];
	return [
		heading("Waiting", shown.length, data.waiting.length),
		shown.length ? table("waiting", 50, ["Job", "User", "Name", "GPUs", "Age", "Reason"], shown, cells) :
			el("p.empty", filter.user ? `No job of ${filter.user} waits for a GPU.` : "No job waits for a GPU."),
	];
}

function reservationsPart(data) {
	const all = data.reservations, when = time => moment(Date.parse(time) / 1000);
	return all.length ? [
		heading("Reservations", all.length, all.length),
		table("reservations", 50, ["Reservation", "GPUs", "For", "From", "Until", "Note"], all,
			r => [r.id, (r.gpus || []).join(", "), r.for, when(r.from), when(r.until), r.note]),
	] : [];
}

// axisTop is a round number that is at least the largest value.
function axisTop(largest) {
	const unit = 10 ** Math.floor(Math.log10(largest || 1));
	return unit * [1, 2, 3, 4, 6, 8, 10].find(factor => factor * unit >= largest);
}

function dayChart(dates, users) {
	const days = dates.map((date, i) => ({date, hours: sum(users.map(u => u.hours[i])), idle: sum(users.map(u => u.idle[i]))}));
	const top = axisTop(Math.max(...days.map(d => d.hours)));
	const column = d => {
		const label = `${day(d.date)}: ${hours(d.hours)} GPU-hours, ${hours(d.idle)} of them idle`;
		const element = titled(label, el("div.day", part(".wasted", d.idle / top, "height"), part(".used", (d.hours - d.idle) / top, "height")));
		element.setAttribute("role", "img");
		element.setAttribute("aria-label", label);
		return element;
	};
	return el("figure.panel",
		el("figcaption", el("b", "GPU-hours each day"), el("span.key", el("i.used"), "in use"), el("span.key", el("i.wasted"), "held but idle")),
		el("div.chart",
			el("div.scale.muted", [top, top / 2, 0].map(n => el("span", n.toLocaleString("en", {maximumSignificantDigits: 3})))),
			el("div.days", days.map(column)),
			el("div.dates.muted", dates.filter((_, i) => i % 7 === 0).map(date => el("span", day(date))))));
}

function usePart(data, filter, setFilter) {
	if (!data.use.length && !data.about.records_missing) return [];
	const users = data.use.filter(u => !filter.user || u.user === filter.user);
	const ranked = users.map(u => ({user: u.user, hours: sum(u.hours), idle: sum(u.idle)})).sort((a, b) => b.hours - a.hours);
	const cells = u => [
		userButton(u.user, setFilter) || "(none)",
		el("span.stack", part(".used", (u.hours - u.idle) / ranked[0].hours), part(".wasted", u.idle / ranked[0].hours)),
		hours(u.hours), [hours(u.idle), el("span.muted.percent", `${whole(100 * u.idle / u.hours || 0)}%`)],
	];
	return [
		el("h2", "Use ", el("span.muted", "in the last 4 weeks")),
		data.about.records_missing && el("p.warning", "△ Usage records could not be read, so hours may be missing. gpulease usage says why."),
		users.length && el("div.charts", dayChart(data.about.days, users), table("users", 10, ["User", "", "GPU-hours", "Idle"], ranked, cells)),
		!users.length && data.use.length && el("p.empty", `There is no record of ${filter.user}.`),
	];
}

