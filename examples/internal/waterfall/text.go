package waterfall

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// The columns add up to less than a terminal's 80.
const (
	labelWidth = 36
	barWidth   = 32
)

// Text draws the sections for a terminal, with ANSI colours if asked.
func Text(sections []Section, colour bool) string {
	paint := func(code, text string) string {
		if !colour {
			return text
		}
		return "\x1b[" + code + "m" + text + "\x1b[0m"
	}
	const bold, faint = "1", "2"
	tints := map[string]string{"client": "36", "server": "35"}

	var b strings.Builder
	for n, s := range sections {
		if n > 0 {
			b.WriteByte('\n')
		}
		axis := fmt.Sprintf("0%*s", barWidth-1, Duration(s.Length))
		fmt.Fprintf(&b, "%s %9s %s\n", paint(bold, fmt.Sprintf("%-*s", labelWidth, s.Title)), "", paint(faint, axis))
		for i, row := range s.Rows {
			label, stroke := "├ "+row.Name, "▬"
			if row.Phase {
				label, stroke = row.Side+": "+row.Name, "█"
			} else if i == len(s.Rows)-1 || s.Rows[i+1].Phase {
				label = "└ " + row.Name
			}
			column := func(d time.Duration) int { return int(math.Round(barWidth * float64(d) / float64(s.Length))) }
			from := min(max(column(row.Offset), 0), barWidth-1)
			width := column(row.Offset+row.Length) - from
			if width < 1 {
				width, stroke = 1, "|"
			}
			fmt.Fprintf(&b, "%-*s %8s  %s%s%s\n", labelWidth, "  "+label, Duration(row.Length),
				paint(faint, strings.Repeat("·", from)), paint(tints[row.Side], strings.Repeat(stroke, width)),
				paint(faint, strings.Repeat("·", barWidth-from-width)))
		}
	}
	return b.String()
}
