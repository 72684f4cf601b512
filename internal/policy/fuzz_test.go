package policy

import (
	"crypto/x509"
	"regexp"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

// FuzzNames checks what is granted with the matcher that TLS clients use.
func FuzzNames(f *testing.F) {
	f.Add("web", "web", "web.apps.example")
	f.Add("*", "Web", "db.apps.example")
	f.Add("a.b", "a.b", "a.b.apps.example")
	f.Add("web", "server", "Server.dc1.consul.")
	f.Add("web", "consul", "*.dc1.consul")
	f.Add("{service}", "db", "db.apps.example")
	wide := pluginConfig(f, servers+anyJob+`dns_names = ["*"] }`)
	narrow := pluginConfig(f, servers+anyJob+`dns_names = ["{job}.apps.example"] }`)

	f.Fuzz(func(t *testing.T, jobID, service, name string) {
		job, task := nomad.Task{Namespace: "prod", JobID: jobID}, asks(service, name)
		if got, err := decide(wide, job, task); err == nil {
			cert := &x509.Certificate{DNSNames: got.DNSNames}
			for _, host := range []string{
				"server.dc1.consul", "server.dc2.consul", "n.server.dc1.consul", "consul.service.consul",
				"consul.service.dc1.consul", "server.dc1.peering." + trustDomain, "server.global.nomad", "localhost",
			} {
				if cert.VerifyHostname(host) == nil {
					t.Errorf("names %q pass for %s", got.DNSNames, host)
				}
			}
		}
		got, _ := decide(narrow, job, task)
		for _, granted := range got.DNSNames {
			label, rest, _ := strings.Cut(granted, ".")
			own := label == service && (rest == "service.consul" || rest == "service.dc1.consul")
			if !own && (label != jobID || rest != "apps.example") || granted != strings.ToLower(granted) {
				t.Errorf("job %q with service %q got the name %q", jobID, service, granted)
			}
		}
	})
}

func FuzzMatchAgreesWithRegexp(f *testing.F) {
	f.Add("a*b*c", "a-b-b-c")
	f.Add("ab*ba", "aba")
	f.Add("*a**a", "a")
	f.Fuzz(func(t *testing.T, pattern, text string) {
		expression, err := regexp.Compile(`(?s)^` + strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, `.*`) + `$`)
		if err != nil || strings.ContainsRune(pattern, '\ufffd') {
			return // regexp reads runes, and takes any stray byte for this one
		}
		if got := match(pattern, text, nil); got != expression.MatchString(text) {
			t.Errorf("match(%q, %q) = %v", pattern, text, got)
		}
	})
}
