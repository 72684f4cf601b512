package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// A measure is one quantity, of which less is better.
type measure struct {
	title, unit string
	goals       []goal
}

// A goal bounds each subject's median: as a share of the rival's, or with no
// rival in the measure's own unit.
type goal struct {
	subjects []contender
	rival    string
	atMost   float64
}

type report struct {
	Format  int       `json:"format"`
	Date    time.Time `json:"date"`
	Machine machine   `json:"machine"`
	Figures []*figure `json:"figures"`
}

type figure struct {
	Title    string    `json:"title"`
	Unit     string    `json:"unit"`
	Series   []*series `json:"series"`
	Verdicts []verdict `json:"goals,omitempty"`
}

type series struct {
	Name    string    `json:"name"`
	Median  float64   `json:"median"`
	Min     float64   `json:"min"`
	Max     float64   `json:"max"`
	Samples []float64 `json:"samples"`
}

type verdict struct {
	Subject string  `json:"subject"`
	Rival   string  `json:"rival,omitempty"`
	Got     float64 `json:"got"`
	AtMost  float64 `json:"at_most"`
	Met     bool    `json:"met"`
}

func newReport(t cluster.TB) *report {
	return &report{Format: 1, Date: time.Now().UTC().Truncate(time.Second), Machine: describeMachine(t)}
}

// add records one sample and shows it as progress.
func (r *report) add(t cluster.TB, m measure, name string, sample float64) {
	t.Logf("%s: %s: %s %s", m.title, name, number(sample), m.unit)
	i := slices.IndexFunc(r.Figures, func(f *figure) bool { return f.Title == m.title })
	if i < 0 {
		i, r.Figures = len(r.Figures), append(r.Figures, &figure{Title: m.title, Unit: m.unit})
	}
	r.Figures[i].add(name, sample)
	r.Figures[i].judge(m.goals)
}

func (f *figure) find(name string) *series {
	if i := slices.IndexFunc(f.Series, func(s *series) bool { return s.Name == name }); i >= 0 {
		return f.Series[i]
	}
	return nil
}

func (f *figure) add(name string, sample float64) {
	s := f.find(name)
	if s == nil {
		s = &series{Name: name}
		f.Series = append(f.Series, s)
		slices.SortStableFunc(f.Series, func(a, b *series) int { return cmp.Compare(rank(a.Name), rank(b.Name)) })
	}
	s.Samples = append(s.Samples, sample)
	sorted := slices.Sorted(slices.Values(s.Samples))
	last := len(sorted) - 1
	s.Min, s.Median, s.Max = sorted[0], (sorted[last/2]+sorted[(last+1)/2])/2, sorted[last]
}

func rank(name string) int {
	if i := slices.IndexFunc(everyone, func(c contender) bool { return c.name == name }); i >= 0 {
		return i
	}
	return len(everyone)
}

// judge passes over a goal whose subject or rival has not been measured.
func (f *figure) judge(goals []goal) {
	f.Verdicts = nil
	for _, g := range goals {
		scale := 1.0
		if g.rival != "" {
			rival := f.find(g.rival)
			if rival == nil || rival.Median == 0 {
				continue
			}
			scale = rival.Median
		}
		for _, subject := range g.subjects {
			if s := f.find(subject.name); s != nil {
				got := s.Median / scale
				f.Verdicts = append(f.Verdicts, verdict{s.Name, g.rival, got, g.atMost, got <= g.atMost})
			}
		}
	}
}

func (r *report) print(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "\n%s\n", r.Machine)
	for _, f := range r.Figures {
		fmt.Fprintf(table, "\n%s\n", f.Title)
		for _, s := range f.Series {
			fmt.Fprintf(table, "  %s\t%s %s\t(%s to %s, n=%d)\t%s\n",
				s.Name, number(s.Median), f.Unit, number(s.Min), number(s.Max), len(s.Samples), f.verdictsOn(s.Name))
		}
	}
	return table.Flush()
}

func (f *figure) verdictsOn(name string) string {
	var texts []string
	for _, v := range f.Verdicts {
		if v.Subject != name {
			continue
		}
		outcome := "MISSED"
		if v.Met {
			outcome = "met"
		}
		if v.Rival == "" {
			texts = append(texts, fmt.Sprintf("goal %s: %s", strings.TrimSpace(number(v.AtMost)+" "+f.Unit), outcome))
		} else {
			texts = append(texts, fmt.Sprintf("%s of %s, goal %s: %s", number(v.Got), v.Rival, number(v.AtMost), outcome))
		}
	}
	return strings.Join(texts, "; ")
}

// number keeps three significant digits, and never uses an exponent.
func number(value float64) string {
	if math.Abs(value) < 100 {
		value, _ = strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
		return strconv.FormatFloat(value, 'f', -1, 64)
	}
	return strconv.FormatFloat(value, 'f', 0, 64)
}

func (r *report) save(dir string) error {
	encoded, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "bench.json"), append(encoded, '\n'), 0o644); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "bench.svg"), []byte(r.chart()), 0o644)
}
