package main

import (
	"fmt"
	"html"
	"math"
	"strings"
)

// The chart's geometry, in pixels.
const (
	panelWidth  = 520
	panelsInRow = 2
	labelWidth  = 150
	barWidth    = 270
	lineHeight  = 20
	margin      = 16
)

// chart draws a panel for each figure: a bar to the median, a line over the range.
func (r *report) chart() string {
	var body strings.Builder
	top, tallest := margin+2*lineHeight, 0
	for i, f := range r.Figures {
		if i%panelsInRow == 0 {
			top, tallest = top+tallest, 0
		}
		fmt.Fprintf(&body, "<g transform=\"translate(%d %d)\">\n%s</g>\n", margin+i%panelsInRow*panelWidth, top, f.panel())
		tallest = max(tallest, (len(f.Series)+2)*lineHeight)
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="100%%" height="100%%" fill="white"/>
<text x="%d" y="%d">Medians and ranges; shorter is better. Each panel has its own scale.</text>
<text x="%[3]d" y="%[5]d" fill="#59636e">%[6]s</text>
%[7]s</svg>
`, 2*margin+panelsInRow*panelWidth, top+tallest, margin, margin+4, margin+lineHeight, html.EscapeString(r.Machine.String()), body.String())
}

func (f *figure) panel() string {
	longest := math.SmallestNonzeroFloat64
	for _, s := range f.Series {
		longest = max(longest, s.Max)
	}
	width := func(value float64) float64 { return max(value, 0) / longest * barWidth }

	var svg strings.Builder
	fmt.Fprintf(&svg, "<text y=\"14\" font-weight=\"bold\">%s</text>\n", html.EscapeString(f.Title))
	for i, s := range f.Series {
		colour := "#afb8c1"
		if i := rank(s.Name); i < len(everyone) && everyone[i].isLeaf() {
			colour = "#2da44e"
		}
		fmt.Fprintf(&svg, `<g transform="translate(%d %d)"><text x="-8" y="12" text-anchor="end">%s</text>`+
			`<rect y="2" width="%.1f" height="13" fill="%s"/><path d="M%.1f 8.5H%.1f" stroke="#1f2328"/>`+
			`<text x="%.1f" y="12">%s %s</text></g>`+"\n",
			labelWidth, (i+1)*lineHeight, html.EscapeString(s.Name),
			max(width(s.Median), 1), colour, width(s.Min), width(s.Max), width(s.Max)+6, number(s.Median), f.Unit)
	}
	return svg.String()
}
