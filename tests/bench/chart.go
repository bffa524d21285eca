//go:build linux

package main

import (
	"fmt"
	"html"
	"maps"
	"math"
	"strings"
)

// The chart's layout, in pixels. Its axis is logarithmic, from slowest to fastest.
const (
	chartWidth, chartTop, rowHeight = 980, 92, 24
	axisLeft, axisRight             = 460, 940
	slowest, fastest                = 0.125, 32

	metColour, missedColour, plainColour = "#2166ac", "#d6604d", "#8c8c8c"
)

// speed turns a ratio into how many times as fast as the peer we are.
func (r result) speed(ratio float64) float64 {
	if lessIsBetter(r.Unit) {
		return 1 / ratio
	}
	return ratio
}

func onAxis(speed float64) float64 {
	return axisLeft + (axisRight-axisLeft)*math.Log(min(max(speed, slowest), fastest)/slowest)/math.Log(fastest/slowest)
}

type drawing struct{ strings.Builder }

func (d *drawing) text(x, y float64, attributes, text string) {
	fmt.Fprintf(d, "<text x=\"%.1f\" y=\"%.1f\" %s>%s</text>\n", x, y, attributes, html.EscapeString(text))
}

func (d *drawing) box(x, y, width, height float64, colour string) {
	fmt.Fprintf(d, "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" fill=\"%s\"/>\n", x, y, width, height, colour)
}

// chart draws a bar for each row that has a peer, as an SVG image.
func chart(results map[string]result) string {
	results = maps.Clone(results)
	maps.DeleteFunc(results, func(_ string, got result) bool { return got.Ratio == 0 })
	const title = "How many times as fast as the peer"
	var d drawing
	bottom := float64(chartTop + rowHeight*len(results))
	fmt.Fprintf(&d, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %.0f" font-family="sans-serif" font-size="13" role="img"><title>%s</title>`+"\n",
		chartWidth, bottom+12, title)
	d.box(0, 0, chartWidth, bottom+12, "#fff")
	d.text(16, 28, `font-size="17" font-weight="bold"`, title)
	x := 16.0
	for _, key := range [][2]string{{metColour, "meets its target"}, {missedColour, "misses it"}, {plainColour, "has none"}} {
		d.box(x, 42, 12, 12, key[0])
		d.text(x+18, 53, "", key[1])
		x += float64(40 + 7*len(key[1]))
	}
	d.box(x, 39, 2, 18, "#000")
	d.text(x+9, 53, "", "target")
	for speed := slowest; speed <= fastest; speed *= 2 {
		colour, label := "#e4e4e4", fmt.Sprintf("%g×", speed)
		if speed < 1 {
			label = fmt.Sprintf("1/%g", 1/speed)
		} else if speed == 1 {
			colour = plainColour
		}
		d.box(onAxis(speed)-0.5, chartTop-4, 1, bottom-chartTop+4, colour)
		d.text(onAxis(speed), chartTop-10, `text-anchor="middle" fill="#555"`, label)
	}
	for i, name := range inOrder(results) {
		d.bar(float64(chartTop+rowHeight*i), name, results[name])
	}
	return d.String() + "</svg>\n"
}

func (d *drawing) bar(y float64, name string, got result) {
	d.text(16, y+16, `font-weight="bold"`, name)
	d.text(230, y+16, `fill="#555"`, got.PeerName)
	speed, colour := got.speed(got.Ratio), metColour
	if got.Target == 0 {
		colour = plainColour
	} else if !got.Met {
		colour = missedColour
	}
	left, right := min(onAxis(1), onAxis(speed)), max(onAxis(1), onAxis(speed))
	d.box(left, y+5, max(1, right-left), rowHeight-10, colour)
	if got.Target > 0 {
		target := onAxis(got.speed(got.Target))
		d.box(target-1, y+2, 2, rowHeight-4, "#000")
		right = max(right, target)
	}
	d.text(right+6, y+16, "", fmt.Sprintf("%.2f×", speed))
}
