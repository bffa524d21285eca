package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"golang.org/x/term"
)

type status string

const (
	statusOK   status = "ok"
	statusWarn status = "warn"
	statusFail status = "fail"
	statusSkip status = "skip"
)

// section is a part of the report.
type section string

const (
	sectionLocal  section = "this host"
	sectionServer section = "server"
	sectionPath   section = "between them"
)

// row is the result of one check.
type row struct {
	Section section `json:"section"`
	Name    string  `json:"name"`
	Status  status  `json:"status"`
	Detail  string  `json:"detail"`
	Advice  string  `json:"advice,omitzero"`
}

// measurement is one figure for RDMA, and the same for TCP if there is one.
type measurement struct {
	Name string  `json:"name"`
	Unit string  `json:"unit"`
	RDMA float64 `json:"rdma"`
	TCP  float64 `json:"tcp,omitzero"`
}

// report collects the results, and shows progress meanwhile.
type report struct {
	rows         []row
	measurements []measurement

	progress io.Writer
	terminal bool
}

func newReport(progress io.Writer) *report {
	file, ok := progress.(*os.File)
	return &report{progress: progress, terminal: ok && term.IsTerminal(int(file.Fd())), measurements: []measurement{}}
}

// The most characters in a row's name, and in each of its other texts.
const maxName, maxText = 24, 600

// add is the only way into the report, so no text of a peer's can get there raw.
func (r *report) add(in section, rows ...row) {
	for _, x := range rows {
		if !slices.Contains([]status{statusOK, statusWarn, statusFail, statusSkip}, x.Status) {
			x.Status = statusWarn
		}
		r.rows = append(r.rows, row{in, printable(x.Name, maxName), x.Status, printable(x.Detail, maxText), printable(x.Advice, maxText)})
	}
}

// printable cuts text to about limit bytes, and escapes whatever could start a
// line, move the cursor or reorder what is shown.
func printable(text string, limit int) string {
	var b strings.Builder
	for _, c := range text {
		switch {
		case b.Len() >= limit:
			return b.String() + "..."
		case strconv.IsPrint(c):
			b.WriteRune(c)
		default:
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(c), "'"))
		}
	}
	return b.String()
}

// begin shows what is being checked: on a terminal in a line that rewrites itself.
func (r *report) begin(what string) {
	if r.terminal {
		fmt.Fprintf(r.progress, "\r\x1b[Kchecking %s ...", what)
	} else {
		fmt.Fprintf(r.progress, "checking %s\n", what)
	}
}

func (r *report) endProgress() {
	if r.terminal {
		fmt.Fprint(r.progress, "\r\x1b[K")
	}
}

func (r *report) names(with status) (names []string) {
	for _, x := range r.rows {
		if x.Status == with {
			names = append(names, x.Name)
		}
	}
	return names
}

// err names the checks that failed.
func (r *report) err() error {
	failed := r.names(statusFail)
	if len(failed) > 0 {
		return fmt.Errorf("failed: %s", strings.Join(failed, ", "))
	}
	return nil
}

func (r *report) writeJSON(w io.Writer) error {
	r.endProgress()
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	return out.Encode(struct {
		OK           bool          `json:"ok"`
		Checks       []row         `json:"checks"`
		Measurements []measurement `json:"measurements"`
	}{r.err() == nil, r.rows, r.measurements})
}

func (r *report) writeText(w io.Writer) error {
	r.writeRows(w)
	if len(r.measurements) > 0 {
		table := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
		fmt.Fprintln(table, "Speed\tRDMA\tTCP\tRDMA/TCP")
		for _, m := range r.measurements {
			tcp, ratio := "-", "-"
			if m.TCP > 0 {
				tcp, ratio = figure(m.TCP)+" "+m.Unit, fmt.Sprintf("%.2f", m.RDMA/m.TCP)
			}
			fmt.Fprintf(table, "  %s\t%s %s\t%s\t%s\n", m.Name, figure(m.RDMA), m.Unit, tcp, ratio)
		}
		fmt.Fprintln(table)
		_ = table.Flush()
	}
	verdict := "PASS"
	if r.err() != nil {
		verdict = "FAIL"
	}
	_, err := fmt.Fprintf(w, "%s: %d ok, %d failed, %d with a warning, %d skipped\n", verdict,
		len(r.names(statusOK)), len(r.names(statusFail)), len(r.names(statusWarn)), len(r.names(statusSkip)))
	return err
}

func (r *report) writeRows(w io.Writer) {
	r.endProgress()
	width := 0
	for _, x := range r.rows {
		width = max(width, len(x.Name))
	}
	for _, in := range []section{sectionLocal, sectionServer, sectionPath} {
		rows := slices.DeleteFunc(slices.Clone(r.rows), func(x row) bool { return x.Section != in })
		if len(rows) == 0 {
			continue
		}
		fmt.Fprintln(w, strings.ToUpper(string(in[:1]))+string(in[1:]))
		for _, x := range rows {
			label := string(x.Status)
			if x.Status == statusFail {
				label = "FAIL"
			}
			fmt.Fprintf(w, "  %-4s  %-*s  %s\n", label, width, x.Name, x.Detail)
			if x.Advice != "" {
				fmt.Fprintf(w, "  %-4s  %-*s  -> %s\n", "", width, "", x.Advice)
			}
		}
		fmt.Fprintln(w)
	}
}

// figure writes about three digits, and no exponent.
func figure(v float64) string {
	decimals := 0
	for limit := 100.0; v < limit && decimals < 4; limit /= 10 {
		decimals++
	}
	return strconv.FormatFloat(v, 'f', decimals, 64)
}
