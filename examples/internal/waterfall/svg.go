package waterfall

import (
	"fmt"
	"html"
	"strings"
	"time"
)

// The picture's measures, in pixels.
const (
	pictureWidth = 820
	margin       = 20
	rowHeight    = 21
	timesEnd     = 345
	axisStart    = 365
	axisWidth    = pictureWidth - margin - axisStart
)

// The picture has its own background, so that it is legible on any page.
const style = `<style>
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #fff; stroke: #d0d7de } line { stroke: #e4e8ec }
.strong { font-weight: 600 } .faint { fill: #59636e; font-size: 12px }
.client { fill: #0969da } .server { fill: #bc4c00 } rect.step { opacity: .6 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .card { fill: #151b23; stroke: #3d444d } line { stroke: #2a313c }
  .faint { fill: #9198a1 } .client { fill: #58a6ff } .server { fill: #f0883e }
}
</style>
`

// SVG draws the sections as a picture.
func SVG(sections []Section) string {
	var b strings.Builder
	y := margin / 2
	text := func(x int, class, anchor, content string) {
		fmt.Fprintf(&b, "<text x=\"%d\" y=\"%d\" class=%q text-anchor=%q>%s</text>\n", x, y, class, anchor, html.EscapeString(content))
	}
	for _, s := range sections {
		pixels := func(d time.Duration) float64 { return axisWidth * float64(d) / float64(s.Length) }
		y += rowHeight
		text(margin, "strong", "start", strings.ToUpper(s.Title))
		for at, step := time.Duration(0), gridStep(s.Length); at <= s.Length; at += step {
			x := axisStart + int(pixels(at))
			text(x, "faint", "middle", Duration(at))
			fmt.Fprintf(&b, "<line x1=\"%d\" x2=\"%[1]d\" y1=\"%d\" y2=\"%d\"/>\n", x, y+6, y+6+rowHeight*len(s.Rows))
		}
		for _, row := range s.Rows {
			y += rowHeight
			class := row.Side
			if row.Phase {
				text(margin, "strong "+row.Side, "start", row.Side+": "+row.Name)
			} else {
				text(margin+14, "", "start", row.Name)
				class += " step"
			}
			text(timesEnd, "faint", "end", Duration(row.Length))
			fmt.Fprintf(&b, "<rect x=\"%.1f\" y=\"%d\" width=\"%.1f\" height=\"12\" rx=\"2\" class=%q/>\n",
				axisStart+pixels(row.Offset), y-10, max(2, pixels(row.Length)), class)
		}
		y += rowHeight * 2 / 3
	}
	y += margin / 4
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img">
<title>The trace of one connection: each state of its client and its server, as a waterfall</title>
%[3]s<rect x="0.5" y="0.5" width="%d" height="%d" rx="8" class="card"/>
%s</svg>
`, pictureWidth, y, style, pictureWidth-1, y-1, &b)
}

// gridStep is the finest round step that cuts length into at most six parts.
func gridStep(length time.Duration) time.Duration {
	for power := time.Duration(1); ; power *= 10 {
		for _, step := range []time.Duration{power, 2 * power, 5 * power} {
			if length/6 <= step {
				return step
			}
		}
	}
}
