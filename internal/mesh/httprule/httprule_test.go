package httprule

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"net/textproto"
	"net/url"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func request(t testing.TB, line string, headers ...string) *Request {
	method, target, _ := strings.Cut(line, " ")
	r := &Request{Method: method, Host: "api", Header: textproto.MIMEHeader{}}
	testkit.Must(t, r.SetTarget(target))
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		r.Header.Add(name, value)
	}
	return r
}

func whole(t testing.TB, expression string) *regexp.Regexp {
	compiled, err := WholeValue(expression)
	testkit.Must(t, err)
	return compiled
}

func TestNormalization(t *testing.T) {
	for _, c := range []struct {
		settings     Normalization
		target, want string
	}{
		{Normalization{}, "/a/./b/../c/%2e%2E/d?/../%61", "/a/d?/../%61"},
		{Normalization{}, "/../a/..", "/"},
		{Normalization{}, "/a//../b/.", "/a/b/"},
		{Normalization{}, `/a\b\..\%7Ec%2f%5C%252e%20`, "/a/~c%2f%5C%252e%20"},
		{Normalization{}, "//a/é|/.b/...?", "//a/%C3%A9%7C/.b/...?"},
		{Normalization{}, "*", "*"},
		{Normalization{}, "/a%00", "NUL"},
		{Normalization{Disabled: true}, `/a/../%61\é`, `/a/../%61\é`},
		{Normalization{MergeSlashes: true}, "///a////b//?//", "/a/b/?//"},
		{Normalization{EscapedSlashes: Unescape}, "/a%2F..%5cb%2fc?%2F", "/b/c?%2F"},
		{Normalization{EscapedSlashes: Redirect}, "/a%2Fb", "redirect to /a/b"},
		{Normalization{EscapedSlashes: Reject}, "/a%5Cb", "escaped slash"},
		{Normalization{EscapedSlashes: Reject}, "/a?%2F", "/a?%2F"},
		{Normalization{EscapedSlashes: "from a later release"}, "/a%2fb", "escaped slash"},
		{Normalization{Underscores: Reject}, "/", "such as A_b"},
	} {
		r := request(t, "GET "+c.target, "A_B: c")
		err := c.settings.Apply(r)
		got := r.Path + r.Query
		if errors.Is(err, ErrRedirect) {
			got, err = "redirect to "+got, nil
		}
		if err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %s and %v", c, got, err)
		}
	}
}

func TestMatches(t *testing.T) {
	header := func(name string, text Text, invert bool) Match {
		return Match{Headers: []Field{{Name: HeaderName(name), Text: text, Invert: invert}}}
	}
	parameter := func(name string, text Text) Match { return Match{Query: []Field{{Name: name, Text: text}}} }
	r := request(t, "GET /Api/v1?debug&id=1%32&id=3", "X-Role: Admin", "X-List: a", "X-List: b", "X-Empty: ", "X-Kelvin: \u212a")
	for want, matches := range map[bool][]Match{
		true: {
			{}, {Path: Text{Exact: "/Api/v1"}}, {Path: Text{Prefix: "/Ap"}}, {Path: Text{Prefix: "/api", IgnoreCase: true}}, {Path: Text{Regex: whole(t, `/Api|/Api/v\d`)}},
			{Methods: []string{"PUT", "GET"}},
			header("x-role", Text{Exact: "Admin"}, false), header("X-ROLE", Text{Prefix: "aD", IgnoreCase: true}, false), header("x-role", Text{Suffix: "min"}, false),
			header("x-role", Text{Contains: "dmi"}, false), header("x-role", Text{Regex: whole(t, "A.*")}, false), header("x-role", Text{Exact: "admin"}, true),
			header("x-list", Text{Exact: "a,b"}, false), header("x-empty", Text{}, false), header("x-none", Text{}, true),
			header("host", Text{Exact: "api"}, false), header(":authority", Text{Exact: "api"}, false), header(":method", Text{Exact: "GET"}, false),
			header(":path", Text{Contains: "?debug"}, false),
			parameter("debug", Text{}), parameter("id", Text{Exact: "1%32"}), parameter("id", Text{Regex: whole(t, "1.*")}),
		},
		false: {
			{Path: Text{Exact: "/Api"}}, {Path: Text{Prefix: "/api"}}, {Path: Text{Prefix: "/Api/v1?"}}, {Path: Text{Regex: whole(t, "/Api")}},
			{Path: Text{Regex: whole(t, "/api.*"), IgnoreCase: true}}, {Methods: []string{"PUT"}}, {Methods: []string{"GET"}, Path: Text{Exact: "/"}},
			header("x-role", Text{Exact: "admin"}, false), header("x-role", Text{Regex: whole(t, "dm")}, false), header("x-role", Text{}, true),
			header("x-list", Text{Exact: "a"}, false), header("x-none", Text{}, false), header("x-none", Text{Exact: "a"}, true),
			header("x-kelvin", Text{Exact: "k", IgnoreCase: true}, false),
			parameter("deb", Text{}), parameter("id", Text{Exact: "3"}), parameter("id", Text{Exact: "12"}),
		},
	} {
		for _, m := range matches {
			// As the proxy gets it.
			var decoded Match
			data, err := json.Marshal(m)
			if testkit.Must(t, errors.Join(err, json.Unmarshal(data, &decoded))); decoded.Matches(r) != want {
				t.Errorf("%s: want %t", m, want)
			}
		}
	}
	if _, err := WholeValue("a)|(b"); err == nil {
		t.Error("an expression escaped its anchors")
	}
}

func TestRulesAllowForLenientPrograms(t *testing.T) {
	for _, c := range []struct {
		path        Text
		target      string
		surely, may bool
	}{
		{Text{Regex: whole(t, "/projects/[^/]+/issues")}, "/projects/a%2Fb/issues", true, true},
		{Text{Prefix: "/files"}, "/files/a%20b;v=1", true, true},
		{Text{Prefix: "/files"}, "/files/..%2Fetc", false, true},
		{Text{Prefix: "/"}, "/files/..%2Fetc", true, true},
		{Text{Prefix: "/admin"}, "/files/..%2Fetc", false, true},
		{Text{Exact: "/admin"}, "//admin;a", false, true},
		{Text{Exact: "/a/b"}, "/a%2F.%2Fb", false, true},
		{Text{Exact: "/caf%C3%A9"}, "/caf%c3%a9", false, true},
		{Text{Exact: "/café"}, "/café", false, true},
		{Text{Prefix: "/admin"}, "/files//admin", false, false},
		{Text{Prefix: "/a//"}, "/a/b", false, false},
	} {
		r, m := request(t, "GET "+c.target), Match{Path: c.path}
		if testkit.Must(t, Normalization{}.Apply(r)); m.SurelyMatches(r) != c.surely || m.MayMatch(r) != c.may {
			t.Errorf("%s for %s: want %t and %t", m, c.target, c.surely, c.may)
		}
		if testkit.Must(t, Normalization{Disabled: true}.Apply(r)); m.SurelyMatches(r) != m.Matches(r) || m.MayMatch(r) != m.Matches(r) {
			t.Errorf("%s for %s: with normalisation off, want only the spelling to count", m, c.target)
		}
	}
}

func TestHeaderChangesThatCannotBeMadeAreRefused(t *testing.T) {
	for want, values := range map[string]map[string]string{
		"":                          {"A": "100%", "B": "%%%REQ(:path)%"},
		"the variable %START_TIME%": {"A": "t=%START_TIME%"},
		`header "Host"`:             {"Host": "a"},
		`header ":path"`:            {":path": "/"},
		`header "Content-Length"`:   {"Content-Length": "0"},
		`header "A"`:                {"A": "a\r\nB: c"},
	} {
		if err := (HeaderChanges{Set: values}).Check(); (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%v: got %v", values, err)
		}
	}
}

func TestRetryConditions(t *testing.T) {
	outcomes := map[string]Outcome{
		"unsent": {Undelivered: true}, "unanswered": {}, "500": {Status: 500}, "503": {Status: 503}, "409": {Status: 409}, "200": {Status: 200},
		"grpc14": {Status: 200, Header: textproto.MIMEHeader{"Grpc-Status": {"14"}}}, "limited": {Status: 429, Header: textproto.MIMEHeader{"X-Envoy-Ratelimited": {"true"}}},
	}
	for condition, want := range map[string]string{
		"5xx": "unsent unanswered 500 503", "gateway-error": "unsent unanswered 503", "reset": "unsent unanswered", "connect-failure": "unsent",
		"refused-stream": "unsent", "retriable-4xx": "409", "envoy-ratelimited": "limited", "unavailable": "grpc14", "internal": "",
	} {
		for name, outcome := range outcomes {
			if got := (Retry{On: []string{condition}}).Covers(outcome); got != strings.Contains(want, name) || !IsRetryCondition(condition) {
				t.Errorf("%s covers %s: %t", condition, name, got)
			}
		}
	}
}

func TestHashKey(t *testing.T) {
	r, client := request(t, "GET /?user=q", "User: h", `Cookie: a=b; user="c"`), netip.MustParseAddr("10.0.0.1")
	for want, policies := range map[string][]HashPolicy{
		"h c q 10.0.0.1 []": {{Header: "User"}, {Cookie: "user", SetCookie: true}, {Parameter: "user"}, {SourceIP: true}},
		"q []":              {{Header: "None", Terminal: true}, {Cookie: "none"}, {Parameter: "user", Terminal: true}, {SourceIP: true}},
		"ff [new=ff; Max-Age=60; Path=/a; HttpOnly]": {{Cookie: "new", SetCookie: true, CookieTTL: 60e9, CookiePath: "/a"}},
	} {
		if key, cookies := HashKey(policies, r, client, 255); strings.ReplaceAll(key, "\n", " ")+fmt.Sprint(cookies) != want {
			t.Errorf("got %q and %q, want %s", key, cookies, want)
		}
	}
}

var hardTargets = []string{"/", "/a/../admin", "/%2e%2e/a", `/a\..\admin`, "//admin", "/a/..%2Fadmin", "/a/..;/admin", "/%25%32%65/", "/é?%zz", "/a%5C.%2F%2E./admin"}

func FuzzNormalization(f *testing.F) {
	for i, target := range hardTargets {
		f.Add(target, i%2 == 0, i%3 == 0)
	}
	isAbnormal := regexp.MustCompile(`(?i)\\|/(\.|%2e){1,2}(/|$)`).MatchString
	f.Fuzz(func(t *testing.T, target string, merge, unescape bool) {
		r, settings := &Request{}, Normalization{MergeSlashes: merge}
		if unescape {
			settings.EscapedSlashes = Unescape
		}
		if r.SetTarget(target) != nil || settings.Apply(r) != nil {
			return
		}
		if _, query, found := strings.Cut(target, "?"); found && r.Query != "?"+query || !found && r.Query != "" {
			t.Fatalf("the query became %q", r.Query)
		}
		if isAbnormal(r.Path) || merge && strings.Contains(r.Path, "//") {
			t.Fatalf("%q is not normal", r.Path)
		}
		if parsed, err := url.ParseRequestURI(r.Path); err != nil || parsed.EscapedPath() != r.Path {
			t.Fatalf("net/url reads %q as %v, with %v", r.Path, parsed, err)
		}
		again := &Request{}
		if err := errors.Join(again.SetTarget(r.Path), settings.Apply(again)); err != nil || again.Path != r.Path {
			t.Fatalf("%q becomes %q the second time, with %v", r.Path, again.Path, err)
		}
	})
}

var parameters = regexp.MustCompile(`;[^/]*`)

// readings returns where kinds of program take a path to lead.
func readings(spelled string) (paths []string) {
	decode := func(text string) string {
		decoded, _ := url.PathUnescape(text)
		return decoded
	}
	withoutParameters := parameters.ReplaceAllString(spelled, "")
	for _, decoded := range []string{spelled, decode(spelled), strings.ReplaceAll(decode(spelled), `\`, "/"), decode(withoutParameters)} {
		// As in Consul, a last slash makes another path.
		cleaned := path.Clean(decoded)
		if last := decoded[strings.LastIndex(decoded, "/")+1:]; cleaned != "/" && strings.Trim(last, ".") == "" && len(last) <= 2 {
			cleaned += "/"
		}
		paths = append(paths, decoded, cleaned)
	}
	return paths
}

// However a program reads a path that the proxy has sent on, a deny has covered where it
// leads, and an allow has not been left behind.
func FuzzMatch(f *testing.F) {
	for _, target := range hardTargets {
		f.Add(target, "admin")
		f.Add(target, "a")
	}
	isDirectory := regexp.MustCompile(`^[a-z]+(/[a-z]+)?$`).MatchString
	f.Fuzz(func(t *testing.T, target, directory string) {
		r := &Request{}
		if !isDirectory(directory) || r.SetTarget(target) != nil || (Normalization{}).Apply(r) != nil {
			return
		}
		root := "/" + directory
		tree := Match{Path: Text{Regex: whole(t, "(?s)"+root+"(/.*)?")}}
		for _, reading := range readings(r.Path) {
			inside := reading == root || strings.HasPrefix(reading, root+"/")
			for _, m := range []Match{tree, {Path: Text{Prefix: root}}} {
				if inside && !m.MayMatch(r) {
					t.Fatalf("%q leads to %q, past a deny of %s", r.Path, reading, m)
				}
			}
			if !inside && tree.SurelyMatches(r) {
				t.Fatalf("%q leads to %q, out of an allow of %s", r.Path, reading, tree)
			}
			if exact := (Match{Path: Text{Exact: root}}); reading == root && !exact.MayMatch(r) {
				t.Fatalf("%q leads to %q, past a deny of %s", r.Path, reading, exact)
			}
		}
	})
}
