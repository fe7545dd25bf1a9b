// Elements, and the wording of figures.

const byId = id => document.getElementById(id);
const sum = numbers => numbers.reduce((a, b) => a + b, 0);
const collator = new Intl.Collator("en", {numeric: true});
const sortedSet = names => [...new Set(names)].sort(collator.compare);

// el("p.muted", children...) makes an element. A string becomes text, never markup, and a missing child is left out.
function el(selector, ...children) {
	const [tag, ...classes] = selector.split(".");
	const element = document.createElement(tag);
	if (classes.length) element.className = classes.join(" ");
	fill(element, ...children);
	return element;
}

function fill(element, ...children) {
	if (element.firstChild) element.replaceChildren();
	for (const child of children.flat()) if (child) element.append(child);
}

function titled(title, element) {
	element.title = title;
	return element;
}

function button(selector, action, ...children) {
	const element = el("button" + selector, ...children);
	element.type = "button";
	element.addEventListener("click", action);
	return element;
}

// part is a piece of a bar, with its share of the width or the height.
function part(selector, share, side = "width") {
	const element = el("i" + selector);
	element.style[side] = Math.min(Math.max(100 * share || 0, 0), 100) + "%";
	return element;
}

const words = (...parts) => parts.filter(Boolean).join(" · ");
const whole = n => Math.round(n).toLocaleString("en");
const count = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const hours = n => n >= 10 || n === 0 ? whole(n) : n.toFixed(n >= 1 ? 1 : 2);
const gibibytes = mib => String(Number((mib / 1024).toFixed(mib < 10240 ? 1 : 0)));
const jobOf = holder => holder.job || (holder.pid ? `pid ${holder.pid}` : "");

function age(seconds) {
	const s = Math.max(Math.floor(seconds), 0), two = n => String(Math.floor(n)).padStart(2, "0");
	if (s < 60) return `${s}s`;
	if (s < 3600) return `${Math.floor(s / 60)}m`;
	if (s < 86400) return `${Math.floor(s / 3600)}h${two(s % 3600 / 60)}m`;
	return `${Math.floor(s / 86400)}d${two(s % 86400 / 3600)}h`;
}

const momentFormat = new Intl.DateTimeFormat("en-GB", {day: "numeric", month: "short", hour: "2-digit", minute: "2-digit"});
const dayFormat = new Intl.DateTimeFormat("en-GB", {day: "numeric", month: "short", timeZone: "UTC"});
const moment = seconds => momentFormat.format(seconds * 1000);
const day = date => dayFormat.format(new Date(date));

