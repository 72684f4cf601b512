package metrics

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"time"
	"unicode/utf8"
)

type familyType string

const (
	gauge   familyType = "gauge"
	counter familyType = "counter"
	buckets familyType = "histogram"
)

type label struct{ name, value string }

func with(labels []label, name, value string) []label {
	return append(slices.Clip(labels), label{name, value})
}

// A page is one scrape in the text format. We write it ourselves because a
// metrics library would initialise itself in every task's shim.
type page struct {
	bytes.Buffer
	name string
}

// family starts the metric that the following samples belong to.
func (p *page) family(name string, typ familyType, help string) {
	p.name = name
	fmt.Fprintf(p, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, typ)
}

func (p *page) sample(value float64, labels ...label) { p.suffixed("", value, labels) }

func (p *page) suffixed(suffix string, value float64, labels []label) {
	p.WriteString(p.name + suffix)
	separator := "{"
	for _, l := range labels {
		p.WriteString(separator + l.name + "=")
		p.quote(l.value)
		separator = ","
	}
	if len(labels) > 0 {
		p.WriteByte('}')
	}
	p.WriteString(" " + formatNumber(value) + "\n")
}

// quote writes a label's value. The format has three escapes and demands UTF-8;
// other control characters are replaced, for whoever reads it in a terminal.
func (p *page) quote(value string) {
	p.WriteByte('"')
	for _, r := range value {
		switch {
		case r == '\\' || r == '"':
			p.WriteString(`\` + string(r))
		case r == '\n':
			p.WriteString(`\n`)
		case strconv.IsGraphic(r):
			p.WriteRune(r)
		default:
			p.WriteRune(utf8.RuneError)
		}
	}
	p.WriteByte('"')
}

func formatNumber(value float64) string { return strconv.FormatFloat(value, 'f', -1, 64) }

// bounds run from a warm agent cache to past the default start_timeout.
var bounds = [...]float64{.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 120}

type histogram struct {
	atMost [len(bounds)]uint64
	count  uint64
	sum    time.Duration
}

func (h *histogram) observe(took time.Duration) {
	h.count++
	h.sum += took
	for i, bound := range bounds {
		if took.Seconds() <= bound {
			h.atMost[i]++
		}
	}
}

func (h *histogram) write(p *page, labels ...label) {
	p.histogram(bounds[:], h.atMost[:], h.count, h.sum.Seconds(), labels)
}

func (p *page) histogram(bounds []float64, atMost []uint64, count uint64, sum float64, labels []label) {
	for i, bound := range bounds {
		p.suffixed("_bucket", float64(atMost[i]), with(labels, "le", formatNumber(bound)))
	}
	p.suffixed("_bucket", float64(count), with(labels, "le", "+Inf"))
	p.suffixed("_sum", sum, labels)
	p.suffixed("_count", float64(count), labels)
}
