package page

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpulease/gpulease/internal/gpu"
	"github.com/gpulease/gpulease/internal/status"
	"github.com/gpulease/gpulease/internal/usage"
)

var pictures = flag.String("pictures", "", "write screenshots to this directory; status-page.png is the one for docs")

const markup = `</script><img src=x onerror=alert(1)><!--"'&amp;@SCRIPT@`

func html(t testing.TB, p *Page) string {
	var out strings.Builder
	must(t, p.Write(&out))
	return out.String()
}

// show opens a page as a file, and returns its path.
func (b *browser) show(p *Page) string {
	path := filepath.Join(b.t.TempDir(), "gpus.html")
	must(b.t, os.WriteFile(path, []byte(html(b.t, p)), 0o600))
	b.open("file://" + path)
	return path
}

func (b *browser) picture(name string) {
	if *pictures != "" {
		b.eval("await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
		must(b.t, os.WriteFile(filepath.Join(*pictures, name+".png"), b.call("Page.captureScreenshot", "{}").Data, 0o644))
	}
}

// fits checks that nothing sticks out of the screen, on a desktop and on a small phone.
func (b *browser) fits(name string) {
	for _, width := range []int{1440, 360} {
		b.screen(width, 1100, "light")
		b.want("document.documentElement.scrollWidth", fmt.Sprint(width))
		b.want(`all(".host:nth-child(-n+6) .gpu").filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)`, "")
		b.picture(fmt.Sprint(name, "-", width))
	}
}

func TestInABrowser(t *testing.T) {
	b := startBrowser(t)
	for _, hosts := range []int{1, 44, 1000} {
		b.run(fmt.Sprint(hosts, " hosts"), func(b *browser) { showsEveryGPU(b, hosts) })
	}
	b.run("a shared machine", showsOneHost)
	b.run("little is known", showsWhatIsKnown)
	b.run("filters", filters)
	b.run("charts", charts)
	b.run("names stay text", namesStayText)
	b.run("light and dark", isReadable)
	b.run("stale", saysWhenStale)
	b.run("reloads", reloads)
}

func showsEveryGPU(b *browser, hosts int) {
	c, all, free := sampleCluster(hosts, time.Now()), 0, 0
	for _, h := range c.Hosts {
		all += len(h.GPUs)
		free += len(slices.DeleteFunc(h.GPUs, func(g status.Brief) bool { return g.State != gpu.Free }))
	}
	path := b.show(samplePage(hosts, time.Now()))
	b.t.Logf("drawn after %s ms", b.eval("Math.round(performance.now())"))
	b.counts(".host", hosts)
	b.counts(".gpu", all)
	b.counts(".gpu.free", free)
	b.want(`all("#totals strong")[0].textContent.replaceAll(",", "")`, fmt.Sprintf("%d of %d GPUs free", free, all))
	b.want(`all(".model .count b").reduce((n, e) => n + Number(e.textContent), 0)`, fmt.Sprint(free))
	b.counts(".waiting tbody tr", min(len(c.Waiting), 50))
	b.fits(fmt.Sprint("hosts", hosts))
	if hosts > 1 {
		b.shows("#hosts", "✕ fault", "Xid 79: fell off the bus", "✕ the host is down", "7:6")
		b.shows(".waiting tbody tr", "alice", "train", "1h35m", "all fitting GPUs are taken", "starts by")
	}
	if len(c.Waiting) > 50 {
		b.eval(`all("#waiting .more")[0].click()`)
		b.counts(".waiting tbody tr", len(c.Waiting))
	}
	if !slices.Equal(b.requests, []string{"file://" + path}) {
		b.t.Errorf("the page loads %q", b.requests)
	}
}

func showsOneHost(b *browser) {
	b.show(ForHost(sampleHost("alice", time.Now()), time.Now()))
	b.shows("#totals", "1 of 5 GPUs free", "1 held but idle", "1 out of service", "1 job waiting")
	b.want(`all(".gpu .state").map(e => e.textContent)`, "◐ idle 1h06m,● leased,◆ busy,○ free,✕ fault,– excluded")
	b.shows(".gpu.idle", "12/24G", "0%", "alice", "2h00m", "pid 4711 · python3")
	b.want(`all(".gpu.idle .bar i").map(e => e.style.width)`, "50%,0%")
	b.shows(".gpu.leased", "bob", "12.1 · 8G share", "until", "4G share")
	b.shows("#reservations", "r1", "alice")
	b.want(`all("#use")[0].hidden`, "true")
	b.want(`document.documentElement.outerHTML.includes("secret")`, "false")
	b.fits("machine")
}

func showsWhatIsKnown(b *browser) {
	now, free := time.Now(), []status.Brief{{Label: "0", Model: "T4", State: gpu.Free}}
	p := ForCluster(status.Cluster{Hosts: []status.Host{
		{Name: "a-earlier-release", Omitted: 3, GPUs: []status.Brief{
			{Label: "0", Model: "T4", State: gpu.Leased, Holders: []status.BriefHolder{{Job: "7.1", User: "bob"}}},
			{Label: "1", Model: "T4", State: gpu.Unavailable, Reason: "needs a reset"},
		}},
		{Name: "b-late", Reported: now.Add(-time.Hour), GPUs: free},
		{Name: "c-down", Problem: "the host is down", GPUs: free},
	}, Waiting: []status.Waiter{{Holder: status.Holder{Job: "8", User: "bob"}, Count: 1}}}, now)
	p.AddUse(nil, now)
	b.show(p)
	b.shows("#totals", "1 of 4 GPUs free", "1 host with a problem", "3 more not reported")
	b.shows(".gpu", "mem?load?bob7.1")
	b.shows(".host:nth-child(2)", "report is 1h00m old")
	b.shows("#use", "could not be read")
	b.want(`/NaN|undefined|null|1970/.test(all("main")[0].textContent)`, "false")
	b.fits("unknown")

	b.show(ForCluster(status.Cluster{}, now))
	b.shows("main", "No host reports GPUs.", "No job waits for a GPU.")
}

func filters(b *browser) {
	const distinct = `[...new Set(all(%q).map(e => e.textContent))]`
	b.show(samplePage(44, time.Now()))
	b.choose("#user", "bob")
	b.want(fmt.Sprintf(distinct, "section .user"), "bob")
	b.counts(".waiting tbody tr", 1)
	b.click("#clear")
	b.click(`[id="model L40S"]`)
	b.counts(".host", 11)
	b.click("#host")
	b.call("Input.insertText", `{"text": "GPU1"}`)
	b.want(fmt.Sprintf(distinct, ".host h3"), "gpu11,gpu15,gpu19")
	b.choose("#show", "free")
	b.want(fmt.Sprintf(distinct, ".gpu .state"), "○ free")
	b.want("location.hash", "#host=GPU1&model=L40S&show=free")

	b.open(strings.Replace(b.eval("location.href"), "#host=GPU1&model=L40S&show=free", "?again#show=faults", 1))
	b.want(fmt.Sprintf(distinct, ".host h3"), "gpu04,gpu10")
	b.choose("#user", "bob")
	b.shows("#hosts", "No GPU matches the filters.")
}

func charts(b *browser) {
	now, history := time.Now(), &usage.History{}
	start := ChartStart(now)
	for user, gpus := range map[string][]usage.GPU{"alice": {{IdleSeconds: new(3600.0)}, {}}, "bob": {{Fraction: 0.5}}} {
		history.Add(usage.Record{Job: "1", User: user, Started: start.Add(time.Hour), Ended: start.Add(3 * time.Hour), GPUs: gpus})
	}
	p := ForCluster(sampleCluster(1, now), now)
	p.AddUse(history, now)
	b.show(p)
	b.counts(".day", chartDays)
	b.want(`all(".day")[0].title.split(": ")[1]`, "5.0 GPU-hours, 1.0 of them idle")
	b.want(`all(".users tbody td").map(e => e.textContent)`, "alice,,4.0,1.025%,bob,,1.0,00%")
}

func namesStayText(b *browser) {
	now, history := time.Now(), &usage.History{}
	name := markup + strings.Repeat("W", 200)
	history.Add(usage.Record{Job: "1", User: name, Started: now.Add(-time.Hour), Ended: now, GPUs: []usage.GPU{{}}})
	p := ForHost(sampleHost(name, now), now)
	p.AddUse(history, now)
	b.show(p)
	b.choose("#user", name)
	for _, selector := range []string{"title", "h1", "h3", ".gpu .user", ".note", "#waiting", "#reservations", ".users"} {
		b.shows(selector, markup)
	}
	b.counts("img", 0)
	b.counts("script", 2)
	b.fits("markup")
}

// isReadable asks for the contrast of WCAG's level AA.
func isReadable(b *browser) {
	const lightness = `(colour => colour.match(/[\d.]+/g).slice(0, 3).reduce((sum, v, i) =>
		sum + [0.2126, 0.7152, 0.0722][i] * (v <= 10 ? v / 3294 : ((v / 255 + 0.055) / 1.055) ** 2.4), 0.05))`
	const faint = `all("main *").filter(e => [...e.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim())).filter(e => {
		let back = e;
		while (getComputedStyle(back).backgroundColor === "rgba(0, 0, 0, 0)") back = back.parentElement;
		const ratio = ` + lightness + `(getComputedStyle(e).color) / ` + lightness + `(getComputedStyle(back).backgroundColor);
		return Math.max(ratio, 1 / ratio) < 4.5;
	}).map(e => e.textContent)`
	for _, p := range []*Page{ForHost(sampleHost("alice", time.Now()), time.Now()), samplePage(10, time.Now())} {
		b.show(p)
		for _, scheme := range []string{"light", "dark"} {
			b.screen(1440, 2300, scheme)
			b.want(lightness+`(getComputedStyle(document.body).backgroundColor) > 0.5 ? "light" : "dark"`, scheme)
			b.want(faint, "")
			b.picture(scheme)
		}
	}
	if *pictures != "" {
		b.screen(390, 2000, "dark")
		b.click("nav button:nth-child(2)")
		b.picture("phone-dark")
		b.show(samplePage(44, time.Now()))
		b.screen(1400, 790, "light")
		b.picture("status-page")
	}
}

func saysWhenStale(b *browser) {
	b.show(samplePage(4, time.Now()))
	b.want(`all("#stale")[0].checkVisibility()`, "false")
	b.eval(`(now => (Date.now = () => now + 3601000, tick(1000)))(Date.now())`)
	b.want(`all("#stale")[0].checkVisibility()`, "true")
	b.shows("#stale", "This page is out of date. It was written 1h0")
	b.shows("title", "Out of date")
	b.picture("stale")
}

func reloads(b *browser) {
	var served atomic.Pointer[string]
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, *served.Load()) }))
	defer server.Close()
	now := time.Now()
	served.Store(new(html(b.t, samplePage(2, now.Add(-time.Hour)))))
	b.open(server.URL + "/#host=gpu0")
	fresh := html(b.t, samplePage(12, now))
	for _, c := range []struct {
		content string
		hosts   int
	}{{"", 2}, {fresh[:len(fresh)-100], 2}, {fresh, 9}} {
		served.Store(&c.content)
		b.eval("await tick(60000)")
		b.counts(".host", c.hosts)
		b.want(`all("#stale")[0].hidden`, fmt.Sprint(c.content == fresh))
	}

	path := b.show(samplePage(1, now))
	must(b.t, os.WriteFile(path, []byte(fresh), 0o600))
	b.eval("setTimeout(tick, 50, 60000)")
	b.awaitLoad()
	b.counts(".host", 12)
}

func FuzzNamesStayInTheData(f *testing.F) {
	f.Add(markup)
	f.Add("\xff\u2028@DATA@")
	f.Fuzz(func(t *testing.T, name string) {
		const start = `<script id="data" type="application/json">`
		_, rest, _ := strings.Cut(html(t, ForHost(sampleHost(name, time.Now()), time.Now())), start)
		block, _, _ := strings.Cut(rest, "<")
		var data struct{ Hosts []host }
		must(t, json.Unmarshal([]byte(block), &data))
		if got := data.Hosts[0].Name; got != string([]rune(name)) {
			t.Errorf("%q became %q", name, got)
		}
	})
}

func BenchmarkThousandHosts(b *testing.B) {
	c := sampleCluster(1000, time.Now())
	for b.Loop() {
		b.ReportMetric(float64(len(html(b, ForCluster(c, time.Now()))))/(1<<20), "MiB")
	}
}
