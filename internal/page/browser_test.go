package page

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

const patience = 90 * time.Second

// browser is a headless Chromium with one tab. It speaks the DevTools protocol on two pipes.
type browser struct {
	t        *testing.T
	to, from *os.File
	answers  *bufio.Reader
	session  string
	calls    int
	// requests has each address that the tab has asked for, and errors what it has complained of.
	requests, errors []string
}

// message is an answer or an event.
type message struct {
	ID     int
	Method string
	Params json.RawMessage
	Error  json.RawMessage
	Result answer
}

type answer struct {
	TargetID, SessionID, Identifier string
	Data                            []byte
	Result                          struct{ Value string }
	ExceptionDetails                json.RawMessage
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startBrowser(t *testing.T) *browser {
	t.Helper()
	if _, err := exec.LookPath("chromium"); err != nil && os.Getenv("CI") == "" {
		t.Skip("chromium is not installed")
	}
	in, to, err := os.Pipe()
	must(t, err)
	from, out, err := os.Pipe()
	must(t, err)
	home, err := os.MkdirTemp("", "chromium") // short, since it will hold a socket
	must(t, err)
	// Chromium's sandbox refuses root.
	cmd := exec.Command("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run",
		"--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
		"--hide-scrollbars", "--remote-debugging-pipe", "--user-data-dir="+home, "about:blank")
	cmd.Env = append(os.Environ(), "HOME="+home, "TMPDIR="+home, "TZ=UTC")
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{in, out}, &syscall.SysProcAttr{Setpgid: true}
	must(t, cmd.Start())
	in.Close()
	out.Close()
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_ = cmd.Wait()
		to.Close()
		from.Close()
		_ = os.RemoveAll(home)
	})
	b := &browser{t: t, to: to, from: from, answers: bufio.NewReader(from)}
	tab := b.call("Target.createTarget", `{"url": "about:blank"}`).TargetID
	b.session = b.call("Target.attachToTarget", fmt.Sprintf(`{"targetId": %q, "flatten": true}`, tab)).SessionID
	for _, events := range []string{"Page", "Runtime", "Log", "Network"} {
		b.call(events+".enable", "{}")
	}
	// tick(ms) runs the page's timers of that period at once.
	b.call("Page.addScriptToEvaluateOnNewDocument", `{"source": `+quote(`{
		const timers = [], start = setInterval;
		window.setInterval = (action, ms) => (timers.push({action, ms}), ms < 60000 && start(action, ms));
		window.tick = ms => Promise.all(timers.filter(timer => timer.ms === ms).map(timer => timer.action()));
		window.all = selector => [...document.querySelectorAll(selector)];
	}`)+`}`)
	return b
}

func quote(s string) string {
	quoted, _ := json.Marshal(s)
	return string(quoted)
}

// run is a subtest on the same browser, since one takes seconds to start. The page must complain of nothing.
func (b *browser) run(name string, test func(*browser)) {
	parent := b.t
	defer func() { b.t = parent }()
	parent.Run(name, func(t *testing.T) {
		b.t, b.errors = t, nil
		b.screen(1440, 900, "light")
		test(b)
		b.eval("0")
		if b.errors != nil {
			t.Errorf("the browser complains:\n%s", strings.Join(b.errors, "\n"))
		}
	})
}

func (b *browser) call(method, params string) answer {
	b.t.Helper()
	b.calls++
	if b.session != "" {
		params += `, "sessionId": ` + quote(b.session)
	}
	_, err := fmt.Fprintf(b.to, `{"id": %d, "method": %q, "params": %s}`+"\x00", b.calls, method, params)
	must(b.t, err)
	m := b.await(func(m message) bool { return m.ID == b.calls })
	if m.Error != nil || m.Result.ExceptionDetails != nil {
		b.t.Fatalf("%s %s: %s%s", method, params, m.Error, m.Result.ExceptionDetails)
	}
	return m.Result
}

func (b *browser) await(wanted func(message) bool) message {
	b.t.Helper()
	must(b.t, b.from.SetReadDeadline(time.Now().Add(patience)))
	for {
		data, err := b.answers.ReadBytes(0)
		must(b.t, err)
		var m message
		must(b.t, json.Unmarshal(data[:len(data)-1], &m))
		switch m.Method {
		case "Network.requestWillBeSent":
			var event struct{ Request struct{ URL string } }
			must(b.t, json.Unmarshal(m.Params, &event))
			b.requests = append(b.requests, event.Request.URL)
		case "Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening":
			b.errors = append(b.errors, string(m.Params))
		}
		if wanted(m) {
			return m
		}
	}
}

// eval returns the value of a script as text.
func (b *browser) eval(script string) string {
	b.t.Helper()
	return b.call("Runtime.evaluate", `{"awaitPromise": true, "expression": `+quote("(async () => String("+script+"))()")+`}`).Result.Value
}

func (b *browser) awaitLoad() {
	b.t.Helper()
	b.await(func(m message) bool { return m.Method == "Page.loadEventFired" })
}

func (b *browser) open(address string) {
	b.t.Helper()
	b.requests = nil
	b.call("Page.navigate", `{"url": `+quote(address)+`}`)
	b.awaitLoad()
}

func (b *browser) screen(width, height int, scheme string) {
	b.call("Emulation.setDeviceMetricsOverride",
		fmt.Sprintf(`{"width": %d, "height": %d, "deviceScaleFactor": 1, "mobile": %t}`, width, height, width < 600))
	b.call("Emulation.setEmulatedMedia", fmt.Sprintf(`{"features": [{"name": "prefers-color-scheme", "value": %q}]}`, scheme))
}

func (b *browser) want(script string, value string) {
	b.t.Helper()
	if got := b.eval(script); got != value {
		b.t.Errorf("%s is %q, want %q", script, got, value)
	}
}

// shows checks the text of the first element that a selector finds.
func (b *browser) shows(selector string, parts ...string) {
	b.t.Helper()
	got := b.eval("all(" + quote(selector) + ")[0]?.textContent")
	for _, part := range parts {
		if !strings.Contains(got, part) {
			b.t.Errorf("%s lacks %q: %.2000s", selector, part, got)
		}
	}
}

func (b *browser) counts(selector string, count int) {
	b.t.Helper()
	b.want("all("+quote(selector)+").length", fmt.Sprint(count))
}

// click uses the mouse, so it misses an element that is hidden or covered.
func (b *browser) click(selector string) {
	b.t.Helper()
	place := b.eval(`await (async e => {
		e.scrollIntoView({block: "center"});
		for (const frame of [1, 2]) await new Promise(requestAnimationFrame);
		const box = e.getBoundingClientRect();
		return '"x": ' + (box.x + box.width / 2) + ', "y": ' + (box.y + box.height / 2);
	})(all(` + quote(selector) + `)[0])`)
	for _, action := range []string{"mousePressed", "mouseReleased"} {
		b.call("Input.dispatchMouseEvent", fmt.Sprintf(`{"type": %q, %s, "button": "left", "clickCount": 1}`, action, place))
	}
}

func (b *browser) choose(list, value string) {
	b.t.Helper()
	b.want(fmt.Sprintf(`(e => (e.value = %s, e.dispatchEvent(new Event("input")), e.value))(all(%q)[0])`, quote(value), list), value)
}
