package watch

import (
	"cmp"
	"fmt"
	"net/textproto"
	"regexp"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

// httpMatch has the fields of a route's match, and those of an intention's permission.
type httpMatch struct {
	PathExact, PathPrefix, PathRegex string
	CaseInsensitive                  bool
	Methods                          []string
	Header, QueryParam               []fieldMatch
}

type fieldMatch struct {
	Name, Exact, Prefix, Suffix, Contains, Regex string
	Present, Invert, IgnoreCase                  bool
}

// match leaves out the tests that it returns an error for, and so matches more.
func (m httpMatch) match() (match httprule.Match, err error) {
	match.Methods, match.Path = m.Methods, httprule.Text{Exact: m.PathExact, Prefix: m.PathPrefix, IgnoreCase: m.CaseInsensitive}
	match.Path.Regex, err = compile(m.PathRegex)
	fields := func(tests []fieldMatch, name func(string) string) (fields []httprule.Field) {
		for _, f := range tests {
			text, textErr := f.text()
			if err = cmp.Or(err, textErr); textErr == nil {
				fields = append(fields, httprule.Field{Name: name(f.Name), Text: text, Invert: f.Invert})
			}
		}
		return fields
	}
	match.Headers, match.Query = fields(m.Header, httprule.HeaderName), fields(m.QueryParam, strings.Clone)
	return match, err
}

func (f fieldMatch) text() (text httprule.Text, err error) {
	text = httprule.Text{Exact: f.Exact, Prefix: f.Prefix, Suffix: f.Suffix, Contains: f.Contains}
	if text.Regex, err = compile(f.Regex); err == nil && text == (httprule.Text{}) && !f.Present {
		err = fmt.Errorf("a test of %.64q that this proxy does not know", f.Name)
	}
	text.IgnoreCase = f.IgnoreCase
	return text, err
}

func compile(expression string) (*regexp.Regexp, error) {
	if expression == "" {
		return nil, nil
	}
	compiled, err := httprule.WholeValue(expression)
	if err != nil {
		return nil, fmt.Errorf("the regular expression %.128q, which is not valid RE2", expression)
	}
	return compiled, nil
}

// routeDestination is what a route does besides choosing a service.
type routeDestination struct {
	headerChanges

	PrefixRewrite               string
	RequestTimeout, IdleTimeout duration
	NumRetries                  int
	RetryOnConnectFailure       bool
	RetryOn                     []string
	RetryOnStatusCodes          []int
}

func (d routeDestination) rule() (rule mesh.RouteRule, err error) {
	rule.PrefixRewrite, rule.Timeouts = d.PrefixRewrite, mesh.Timeouts{Request: d.RequestTimeout.limit(), Idle: d.IdleTimeout.limit()}
	if path := (httprule.Request{}); d.PrefixRewrite != "" && (path.SetTarget(d.PrefixRewrite) != nil || path.Query != "" || path.Path == "*") {
		return rule, fmt.Errorf("PrefixRewrite = %.128q is not the start of a path", d.PrefixRewrite)
	}
	if i := slices.IndexFunc(d.RetryOn, func(name string) bool { return !httprule.IsRetryCondition(name) }); i >= 0 {
		return rule, unsupported("retrying on %.32q", d.RetryOn[i])
	}
	retry := httprule.Retry{Count: max(d.NumRetries, 1), On: d.RetryOn, Statuses: d.RetryOnStatusCodes}
	if d.RetryOnConnectFailure {
		retry.On = append(slices.Clip(retry.On), "connect-failure")
	}
	if len(retry.On)+len(retry.Statuses) > 0 { // a count alone repeats nothing, as in Envoy
		rule.Retry = retry
	}
	rule.Headers, err = d.headers()
	return rule, err
}

type headerChanges struct{ RequestHeaders, ResponseHeaders headerModifiers }

type headerModifiers struct {
	Add, Set map[string]string
	Remove   []string
}

func (c headerChanges) headers() (mesh.Headers, error) {
	headers := mesh.Headers{Request: c.RequestHeaders.changes(), Response: c.ResponseHeaders.changes()}
	if err := cmp.Or(headers.Request.Check(), headers.Response.Check()); err != nil {
		return headers, unsupported("%v", err)
	}
	return headers, nil
}

func (m headerModifiers) changes() (changes httprule.HeaderChanges) {
	canonical := func(values map[string]string) (renamed map[string]string) {
		for name, value := range values {
			if renamed == nil {
				renamed = map[string]string{}
			}
			// Of two spellings of one name, the same must win at each build.
			name = textproto.CanonicalMIMEHeaderKey(name)
			renamed[name] = max(renamed[name], value)
		}
		return renamed
	}
	for _, name := range m.Remove {
		changes.Remove = append(changes.Remove, textproto.CanonicalMIMEHeaderKey(name))
	}
	changes.Add, changes.Set = canonical(m.Add), canonical(m.Set)
	return changes
}

// meshHTTP is that part of the mesh config entry.
type meshHTTP struct {
	SanitizeXForwardedClientCert bool
	Incoming                     struct {
		RequestNormalization struct {
			InsecureDisablePathNormalization, MergeSlashes             bool
			PathWithEscapedSlashesAction, HeadersWithUnderscoresAction string
		}
	}
}

// settings takes an action that it does not know for the one that rejects.
func (m meshHTTP) settings() mesh.HTTPSettings {
	handling := func(action string) httprule.Handling {
		switch strings.ToUpper(action) {
		case "", "IMPLEMENTATION_SPECIFIC_DEFAULT", "KEEP_UNCHANGED", "ALLOW":
			return httprule.Keep
		case "UNESCAPE_AND_FORWARD":
			return httprule.Unescape
		case "UNESCAPE_AND_REDIRECT":
			return httprule.Redirect
		case "DROP_HEADER":
			return httprule.Drop
		}
		return httprule.Reject
	}
	n := m.Incoming.RequestNormalization
	return mesh.HTTPSettings{HideCaller: m.SanitizeXForwardedClientCert, Normalization: httprule.Normalization{
		Disabled: n.InsecureDisablePathNormalization, MergeSlashes: n.MergeSlashes,
		EscapedSlashes: handling(n.PathWithEscapedSlashesAction), Underscores: handling(n.HeadersWithUnderscoresAction),
	}}
}
