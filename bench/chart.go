package main

import (
	"fmt"
	"html"
	"math"
	"strings"
)

// The chart has a bar for each row: how many times as fast as its peer goverbs
// is, on a log scale, so that twice and half as fast are equally long.
const (
	chartWidth  = 900
	labelWidth  = 470
	rowHeight   = 24
	chartTop    = 56
	slowestBar  = 1.0 / 8
	fastestBar  = 128.0
	aheadColour = "#2a6f97"
	lagColour   = "#c8553d"
)

func chartX(speedup float64) float64 {
	share := math.Log(min(max(speedup, slowestBar), fastestBar)/slowestBar) / math.Log(fastestBar/slowestBar)
	return labelWidth + share*(chartWidth-labelWidth-50)
}

func (s section) svg(results samples) string {
	var bars strings.Builder
	y := chartTop
	for _, r := range s.rows {
		o := r.measure(results)
		if o.ratio == 0 {
			continue
		}
		speedup, colour := o.ratio, aheadColour
		if r.cost {
			speedup = 1 / speedup
		}
		if speedup < 1 {
			colour = lagColour
		}
		left, right := min(chartX(1), chartX(speedup)), max(chartX(1), chartX(speedup))
		label := html.EscapeString(strings.ReplaceAll(r.work+" / "+r.peerName, "`", ""))
		fmt.Fprintf(&bars, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", labelWidth-10, y+16, label)
		fmt.Fprintf(&bars, `<rect x="%.1f" y="%d" width="%.1f" height="16" fill="%s"/>`+"\n", left, y+4, max(right-left, 1), colour)
		fmt.Fprintf(&bars, `<text x="%.1f" y="%d">%sx</text>`+"\n", right+6, y+16, figure(speedup))
		y += rowHeight
	}

	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12" fill="#222">`+"\n", chartWidth, y+10)
	fmt.Fprintf(&svg, `<rect width="%d" height="%d" fill="#fff"/>`+"\n", chartWidth, y+10)
	fmt.Fprintf(&svg, `<text x="10" y="22" font-size="15" font-weight="bold">%s</text>`+"\n", html.EscapeString(s.chart))
	for _, tick := range []float64{0.25, 1, 4, 16, 64} {
		fmt.Fprintf(&svg, `<path d="M%.1f %dV%d" stroke="#ddd"/><text x="%.1[1]f" y="%[4]d" text-anchor="middle" fill="#666">%sx</text>`+"\n",
			chartX(tick), chartTop, y, chartTop-6, figure(tick))
	}
	return svg.String() + bars.String() + "</svg>\n"
}
