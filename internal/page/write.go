package page

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
)

var (
	//go:embed web/page.html
	frame string
	//go:embed web/page.css
	style string
	//go:embed web/text.js
	textScript string
	//go:embed web/hosts.js
	hostsScript string
	//go:embed web/tables.js
	tablesScript string
	//go:embed web/main.js
	mainScript string
)

// Write writes the file, or nothing if the data cannot be encoded.
func (p *Page) Write(w io.Writer) error {
	data, err := p.encode()
	if err != nil {
		return fmt.Errorf("encode the page's data: %w", err)
	}
	_, err = io.WriteString(w, strings.NewReplacer("@STYLE@", style, "@SCRIPT@", script(), "@DATA@", data).Replace(frame))
	return err
}

func script() string { return textScript + hostsScript + tablesScript + mainScript }

// encode gives each host and each job a line. encoding/json escapes "<", so no name can end the block.
func (p *Page) encode() (string, error) {
	about, err := json.Marshal(p.about)
	out := bytes.NewBufferString(`{"about": ` + string(about))
	err = errors.Join(err, encodeList(out, "hosts", p.hosts), encodeList(out, "waiting", p.waiting),
		encodeList(out, "reservations", p.reservations), encodeList(out, "use", p.use))
	return out.String() + "}", err
}

func encodeList[T any](out *bytes.Buffer, name string, list []T) error {
	fmt.Fprintf(out, ",\n%q: [\n", name)
	for i, item := range list {
		if i > 0 {
			out.WriteByte(',')
		}
		if err := json.NewEncoder(out).Encode(item); err != nil {
			return err
		}
	}
	return out.WriteByte(']')
}
