package httprule

import (
	"fmt"
	"net/netip"
	"net/textproto"
	"slices"
	"strings"
)

// RewritePrefix replaces the part of the path that matched. The two are joined as they
// are, so that "/a" to "/" turns "/a/b" into "//b", as in Envoy.
func (r *Request) RewritePrefix(matched Text, prefix string) {
	if prefix != "" {
		rest := r.Path[len(matched.Exact)+len(matched.Prefix):]
		r.setPath(prefix + rest)
	}
}

// HeaderChanges are made in the order of the fields. Names are canonical.
type HeaderChanges struct {
	Remove []string `json:"remove,omitempty"`
	// The values of Add and Set may hold Envoy's variables.
	Add map[string]string `json:"add,omitempty"`
	Set map[string]string `json:"set,omitempty"`
}

// HopByHop lists the headers that concern only one connection.
func HopByHop() []string {
	return []string{"Connection", "Keep-Alive", "Proxy-Connection", "Te", "Transfer-Encoding", "Upgrade", "Http2-Settings"}
}

// Check refuses a change that cannot be made.
func (c HeaderChanges) Check() error {
	var refused []string
	for _, values := range []map[string]string{c.Add, c.Set} {
		for name, value := range values {
			if _, unknown := expand(value, &Request{}, netip.AddrPort{}); unknown != "" {
				refused = append(refused, fmt.Sprintf("the variable %%%.64s%%", unknown))
			} else if !isFreeHeader(name) || strings.ContainsAny(value, "\r\n\x00") {
				refused = append(refused, fmt.Sprintf("setting the header %.64q", name))
			}
		}
	}
	if len(refused) > 0 {
		return fmt.Errorf("%s", slices.Min(refused)) // the same one each time
	}
	return nil
}

// isFreeHeader is false for the headers that frame or address a message.
func isFreeHeader(name string) bool {
	notInToken := func(c rune) bool { return c > '~' || !isUnreserved(byte(c)) && !strings.ContainsRune("!#$%&'*+^`|", c) }
	return name != "" && !strings.ContainsFunc(name, notInToken) && !slices.Contains(append(HopByHop(), "Host", "Content-Length", "Trailer"), name)
}

// Apply changes the header of a request from a client, or of its response. A value that
// comes out empty changes nothing.
func (c HeaderChanges) Apply(header textproto.MIMEHeader, r *Request, client netip.AddrPort) {
	for _, name := range c.Remove {
		header[name] = nil // unlike a missing one, net/http does not fill this in
	}
	for name, value := range c.Add {
		if value, _ = expand(value, r, client); value != "" {
			header[name] = append(slices.Clip(header[name]), value)
		}
	}
	for name, value := range c.Set {
		if value, _ = expand(value, r, client); value != "" {
			header[name] = []string{value}
		}
	}
}

// expand replaces each %VARIABLE%. A last % with no partner is itself.
func expand(value string, r *Request, client netip.AddrPort) (expanded, unknown string) {
	for {
		before, rest, _ := strings.Cut(value, "%")
		name, after, closed := strings.Cut(rest, "%")
		if !closed {
			return expanded + value, ""
		}
		expanded, value = expanded+before, after
		header, isHeader := strings.CutPrefix(name, "REQ(")
		switch {
		case name == "":
			expanded += "%"
		case name == "DOWNSTREAM_REMOTE_ADDRESS":
			expanded += client.String()
		case name == "DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT":
			expanded += client.Addr().String()
		case isHeader && strings.HasSuffix(header, ")") && !strings.Contains(header, "?"):
			expanded += strings.Join(r.values(HeaderName(strings.TrimSuffix(header, ")"))), ",")
		default:
			return "", name
		}
	}
}
